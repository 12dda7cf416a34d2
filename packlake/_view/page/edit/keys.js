// Holding the keys that are pressed while the next sample or page is on its way, and playing them once it is there.

const LONGEST_HOLD_MS = 30_000;
const held = [];
let holds = 0;
let replaying = false;

/** Keeps the keys that are pressed until the promise ends, and then plays them. None lands on the wrong sample. */
export async function holdKeys(promise) {
  holds += 1;
  const tooLate = new Promise((resolve) => setTimeout(resolve, LONGEST_HOLD_MS, true));
  const hasFailed = promise.then(
    () => false,
    () => true,
  );
  if (await Promise.race([hasFailed, tooLate])) held.length = 0;
  while (holds === 1 && held.length) {
    play(held.shift());
    await new Promise((resolve) => setTimeout(resolve));
  }
  holds -= 1;
}

function play(pressed) {
  const target = document.activeElement;
  const { key, code, shiftKey, ctrlKey, altKey, metaKey } = pressed;
  const options = { key, code, shiftKey, ctrlKey, altKey, metaKey, bubbles: true, cancelable: true };
  replaying = true;
  const isPlain = target.dispatchEvent(new KeyboardEvent("keydown", options));
  replaying = false;
  if (!isPlain || metaKey || (ctrlKey && !altKey)) return;
  // Browsers act on real keys only.
  if (!target.matches("textarea, input")) {
    if (key === "Enter") target.click();
    if (key === "Escape") target.closest("dialog")?.close();
  } else if (key === "Backspace") document.execCommand("delete");
  else if ([...key].length === 1) document.execCommand("insertText", false, key);
}

function hold(event) {
  if (!holds || replaying || event.target.closest("header, #controls")) return;
  const isForBrowser = event.metaKey || (event.ctrlKey && !event.altKey) || /^F\d+$/.test(event.key);
  if (isForBrowser && !["Enter", "a", "s", "z", "Z"].includes(event.key)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  if (!event.repeat) held.push(event);
}

addEventListener("keydown", hold, true);
