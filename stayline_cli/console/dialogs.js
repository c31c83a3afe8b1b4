// The confirmation dialog, and the short messages that report an action's result.

import { $, closest, element, h, isAction } from "./dom.js";

const TOAST_MS = 8000;

const dialog = element("confirm", HTMLDialogElement);

/**
 * Shows a dialog. Resolves with the value of the pressed button, or "" if it is cancelled.
 * @param {string} title
 * @param {HTMLElement[]} paragraphs
 * @param {Record<string, string>} choices Each button's value and label.
 * @returns {Promise<string>}
 */
export function confirmed(title, paragraphs, choices) {
  if (dialog.open) return Promise.resolve("");
  const buttons = Object.entries(choices).map(([value, label]) =>
    h("button.danger", { type: "button", value }, label),
  );
  const cancel = h("button", { type: "button", value: "", autofocus: "" }, "Cancel");
  dialog.replaceChildren(
    h("h2", { id: "confirm-title" }, title),
    h("div", { id: "confirm-text" }, paragraphs),
    h("footer", cancel, buttons),
  );
  dialog.showModal();
  return new Promise((resolve) => {
    // The "close" event comes late, and may belong to the previous dialog.
    dialog.onclose = () => dialog.open || resolve("");
    dialog.onclick = (click) => {
      const button = closest(click, "button");
      if (!button || !isAction(click)) return;
      dialog.close();
      resolve(button.getAttribute("value") ?? "");
    };
  });
}

/** @param {string} text */
export function toast(text) {
  const note = h("p", text);
  $("toasts").append(note);
  setTimeout(() => note.remove(), TOAST_MS);
}
