// The address after "#" is the page's only state, so reloading, Back and a sent link all restore it.

const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;
const link = (state, ...children) => element("a", { href: addressOf(state) }, children);

const FIRST_ROWS = 200; // PyTorch's own tests make thousands

// The start of a long list, and a link that shows the rest.
function shortened(items, state) {
  if (state.all || items.length <= FIRST_ROWS) return [items, null];
  const more = link({ ...state, all: "1" }, `Show the other ${number(items.length - FIRST_ROWS)}`);
  return [items.slice(0, FIRST_ROWS), more];
}
