// Builds DOM elements. Strings are never parsed as HTML, so a client's text cannot inject markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Child | Child[]} Children */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/**
 * Returns the page's element with this id, and checks its type.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new TypeError(`The page has no ${type.name} #${id}`);
  return found;
}

export const $ = (/** @type {string} */ id) => element(id, HTMLElement);

/**
 * Creates an element: `h("td.number", { title }, child, ...)`. Skips null and false children.
 * @param {string} name
 * @param {(Attributes | Children)[]} children
 */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const created = document.createElement(tag);
  if (classes.length) created.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [attribute, value] of Object.entries(children.shift() ?? {})) {
      if (isShown(value)) created.setAttribute(attribute, String(value));
    }
  }
  created.append(...nodes(/** @type {Children[]} */ (children)));
  return created;
}

/**
 * Sets the children of `parent`. Existing nodes are updated in place, to keep focus, selection and
 * clicks. A node with a `data-key` is reused only for the same key, so that the focus stays on the
 * same row. If the focused node is removed, the nearest ancestor with a `tabindex` gets the focus.
 * @param {Element} parent
 * @param {Children[]} children
 */
export function show(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const spare = [...parent.childNodes];
  const wanted = nodes(children).map((node) => {
    const index = spare.findIndex((old) => isSameKind(old, node));
    return index < 0 ? node : update(spare.splice(index, 1)[0], node);
  });
  for (const old of spare) old.remove();
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index] ?? null;
    if (present !== node) parent.insertBefore(node, present);
  });
  if (focused && focused !== document.activeElement) {
    const next = focused.isConnected ? focused : parent.closest("[tabindex]");
    if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  }
}

/** @type {(a: Node, b: Node) => boolean} */
function isSameKind(a, b) {
  if (a.nodeName !== b.nodeName) return false;
  return !(a instanceof HTMLElement && b instanceof HTMLElement) || a.dataset.key === b.dataset.key;
}

/** @type {(old: Node, node: Node) => Node} */
function update(old, node) {
  if (old.isEqualNode(node)) return old;
  if (old instanceof Element && node instanceof Element) {
    for (const name of old.getAttributeNames()) {
      if (!node.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    show(old, [...node.childNodes]);
  } else {
    old.nodeValue = node.nodeValue;
  }
  return old;
}

/** @param {Children[]} children */
function nodes(children) {
  const shown = children.flat().filter(isShown);
  return shown.map((child) => (child instanceof Node ? child : new Text(String(child))));
}

/** @param {unknown} value */
function isShown(value) {
  return value !== null && value !== undefined && value !== false;
}

/**
 * Returns the nearest element at or above an event's target that matches `selector`.
 * @param {Event} event
 * @param {string} selector
 */
export function closest({ target }, selector) {
  const found = target instanceof Element ? target.closest(selector) : null;
  return found instanceof HTMLElement ? found : null;
}

/**
 * Enables or disables a button. Unlike the `disabled` attribute, this keeps the keyboard's focus.
 * @param {HTMLElement} button
 * @param {boolean} isEnabled
 */
export function enable(button, isEnabled) {
  button.setAttribute("aria-disabled", String(!isEnabled));
}

/**
 * Whether a click is a new action: its button is enabled, and it is not a double click's second.
 * @param {MouseEvent} click
 */
export function isAction(click) {
  return click.detail <= 1 && !closest(click, '[aria-disabled="true"]');
}

/** @param {string} state */
export function pill(state) {
  return h("span.pill", { "data-state": state }, state.replaceAll("_", " "));
}

/** @param {Record<string, string>} metadata */
export function tags(metadata) {
  return Object.entries(metadata).map(([key, value]) => h("bdi.tag", `${key}=${value}`));
}

/** @type {(columns: number, text: string) => HTMLElement} */
export function emptyRow(columns, text) {
  return h("tr", h("td.empty", { colspan: columns }, text));
}
