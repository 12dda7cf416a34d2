// The buttons, dialogs and hints that the editing modules share.

import { make } from "../dom.js";

/** A button that shows the key that does the same. `kind` has further classes, as in ".primary". */
export const keyButton = (label, key, onclick, kind = "") =>
  make(`button.keyed${kind}`, { type: "button", onclick }, label, make("kbd", {}, key));

/** A modal dialog with a heading. It gives the focus back to where it was. */
export function makeDialog(id, heading, ...children) {
  const close = make("button.quiet", { "aria-label": "Close", tabindex: -1, onclick: () => dialog.close() }, "✕");
  const dialog = make("dialog.editing", { id, "aria-labelledby": `${id}-title` });
  heading.id = `${id}-title`;
  dialog.append(make("div.head", {}, heading, close), ...children);
  document.body.append(dialog);
  return dialog;
}

/** A line that explains keys. Each pair has keys, parted by spaces, and what they do. */
export const hints = (...pairs) =>
  make(
    "p.hints",
    {},
    pairs.map(([keys, text]) =>
      make(
        "span",
        {},
        keys.split(" ").map((key) => make("kbd", {}, key)),
        text,
      ),
    ),
  );

/** A sample's first caption, as its tile has it. */
export function firstCaption(sample, columns) {
  const texts = columns.filter(({ caption }) => caption).flatMap(({ name }) => sample.get(name) ?? []);
  return texts.find((text) => text?.trim()) ?? "";
}
