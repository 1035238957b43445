// Building the page, and wording numbers.

const byId = (id) => document.getElementById(id);

// The only way that anything enters the page. Strings become text nodes, never markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const fill = (parent, ...children) => parent.replaceChildren(...element("div", {}, children).childNodes);
const quiet = (...text) => element("p", { className: "quiet" }, text);
const code = (text) => element("code", {}, text);
const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const someOf = (names, most) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");

function table(className, headings, rows) {
  return element("table", { className },
    element("thead", {}, element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text)))),
    element("tbody", {}, rows));
}

const tableRow = (name, ...cells) =>
  element("tr", {}, element("th", { scope: "row" }, name), cells.map((cell) => element("td", {}, cell)));

function commandBox(command) {
  // A browser would break a line after the hyphens of a flag.
  const text = element("pre", {}, command.split(" ").map((word, index) => [index && " ", element("span", {}, word)]));
  const button = element("button", { type: "button" }, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // a page served over plain HTTP has no clipboard
    }
  };
  return element("div", { className: "command" }, text, button);
}
