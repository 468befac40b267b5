// Making elements. Users' text reaches the page as text nodes and attributes alone.
const $ = (selector) => document.querySelector(selector);

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made[name] = value;
    else if (value !== undefined && value !== false) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS($("svg").namespaceURI, tag), attributes, children);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

// Replaces what `parent` holds. If the focus was inside, it goes to what `selector` finds.
function refill(parent, children, selector) {
  const focused = parent.contains(document.activeElement) && parent !== document.activeElement;
  parent.replaceChildren(...children);
  if (focused) parent.querySelector(selector)?.focus({ preventScroll: true });
}

// The first of `count` positions at which `reached`, which is false and then true, holds.
function bisect(count, reached) {
  let low = 0;
  while (low < count) {
    const middle = (low + count) >>> 1;
    if (reached(middle)) count = middle;
    else low = middle + 1;
  }
  return low;
}

// Runs the action for a key, unless the key is part of one of the browser's shortcuts.
function onKey(event, actions) {
  if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

// Scrolls `element`, and not the page, if what lies at `top` is out of view.
function reveal(element, top, height) {
  const { scrollTop, clientHeight } = element;
  if (top >= scrollTop && top + height <= scrollTop + clientHeight) return;
  const near = top > scrollTop - 2 * height && top < scrollTop + clientHeight + height;
  element.scrollTop = !near ? top - clientHeight / 3 : top < scrollTop ? top : top + height - clientHeight;
}
