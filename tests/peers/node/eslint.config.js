// ESLint checks only files below its working directory, so it runs from the repository's root.

import js from "@eslint/js";
import globals from "globals";

const worklet = "stayline/javascript/capture.js";

export default [
  js.configs.recommended,
  { files: ["tests/peers/node/*.js"], languageOptions: { globals: globals.node } },
  {
    files: ["stayline_cli/console/*.js", "stayline/javascript/*.js", "tests/peers/node/pages/*.js"],
    ignores: [worklet],
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Use h() from dom.js, so that a caller's text is never parsed as HTML.",
        })),
      ],
    },
  },
  { files: [worklet], languageOptions: { globals: globals.audioWorklet } },
];
