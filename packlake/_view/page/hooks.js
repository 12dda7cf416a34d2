// Where other modules, such as those for editing, add to the page. Each hook is a list of functions.

export const hooks = {
  /** `(sample)`, after the open sample's captions and columns are shown. */
  detail: [],
  /** `(event, { id, inDetail })` gives the function that a key runs, if any. `id` is the open or focused sample's. */
  key: [],
  /** `(state)`, before each drawing, which waits for its promise. It may change the version in the address. */
  beforeDrawing: [],
  /** `(state, lake, page)`, after each drawing. `page` is missing after an error. */
  drawn: [],
  /** `(version)` is true if that newer version is known to the module, so that the page need not point to it. */
  newer: [],
};

export const runHooks = (name, ...values) => hooks[name].map((hook) => hook(...values));
