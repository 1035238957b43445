// The address after "#" is the page's only state, so reloading, Back and a sent link all restore it.

const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;
const link = (state, ...children) => element("a", { href: addressOf(state) }, children);

const FIRST_ROWS = 200; // PyTorch's own tests make thousands

// The start of a long list, and a link that shows the rest.
// Once all is shown, an empty marker stands in the link's place, under the list's name.
function shortened(items, state, name) {
  if (items.length <= FIRST_ROWS) return [items, null];
  const end = state.all ? element("span", {}) : link({ ...state, all: "1" }, `Show the other ${number(items.length - FIRST_ROWS)}`);
  end.dataset.list = name;
  return [state.all ? items : items.slice(0, FIRST_ROWS), end];
}

// Takes the keyboard to the first item that the link of that name has revealed.
function focusRevealed(name) {
  const end = document.querySelector(`[data-list="${CSS.escape(name)}"]`), list = end?.previousElementSibling;
  if (!list) return;
  const items = list.matches("table") ? list.tBodies[0].rows : end.parentNode.querySelectorAll(":scope > :is(details, article:has(.mark))");
  items[FIRST_ROWS]?.querySelector("[data-cell]:not(.blank), summary, button")?.focus();
}
