// Renders a call's transcript and its status notices.

import { h, show } from "./dom.js";
import { duration } from "./words.js";

/** @typedef {"caller" | "model"} Speaker */
/** @typedef {Record<"box" | "words" | "speech" | "remark", HTMLElement>} Bubble */

export class Transcript {
  #list;
  /** @type {Map<string, Bubble>} */
  #bubbles = new Map();

  /** @param {HTMLElement} list An element with the class "transcript". */
  constructor(list) {
    this.#list = list;
  }

  clear() {
    this.#bubbles.clear();
    this.#list.replaceChildren();
  }

  /** @type {(speaker: Speaker, itemId: string, words: string) => void} */
  addWords(speaker, itemId, words) {
    this.#keepingTheEndInView(() => this.#bubble(speaker, itemId).words.append(words));
  }

  /** @type {(speaker: Speaker, itemId: string, seconds: number | null) => void} */
  setSpeech(speaker, itemId, seconds) {
    const length = seconds === null ? "speaking…" : `${duration(seconds * 1000)} of speech`;
    this.#keepingTheEndInView(() => show(this.#bubble(speaker, itemId).speech, length));
  }

  /**
   * Sets or clears the remark under an item, such as "interrupted".
   * @param {string} itemId
   * @param {"sending" | "failed" | "interrupted" | null} kind
   * @param {string | null} text
   */
  mark(itemId, kind, text = kind) {
    const bubble = this.#bubbles.get(itemId);
    if (!bubble) return;
    for (const name of ["sending", "failed", "interrupted"]) {
      bubble.box.classList.toggle(name, name === kind);
    }
    this.#keepingTheEndInView(() => show(bubble.remark, text));
  }

  /**
   * Adds a notice. Returns a function that changes its text.
   * @param {"good" | "warning" | "bad" | "plain"} kind
   * @param {string} text
   * @returns {(text: string) => void}
   */
  addNotice(kind, text) {
    const notice = h(`p.notice.${kind}`, text);
    this.#keepingTheEndInView(() => this.#list.append(notice));
    return (newText) => this.#keepingTheEndInView(() => show(notice, newText));
  }

  /** @type {(speaker: Speaker, itemId: string) => Bubble} */
  #bubble(speaker, itemId) {
    const known = this.#bubbles.get(itemId);
    if (known) return known;
    // Hide the length from screen readers, because it changes with every audio delta.
    const speech = h("small.speech", { "aria-hidden": true });
    const [words, remark] = [h("p", { dir: "auto" }), h("small")];
    const box = h(`div.bubble.${speaker}`, h("span.spoken", `${speaker}:`), words, speech, remark);
    const bubble = { box, words, speech, remark };
    this.#bubbles.set(itemId, bubble);
    this.#list.append(box);
    return bubble;
  }

  /** @param {() => void} change */
  #keepingTheEndInView(change) {
    const list = this.#list;
    const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
    change();
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }
}
