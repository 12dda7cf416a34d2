// Fitting the open picture into the stage, zooming into it, and dragging it about.

import { byId, clamp, make } from "../dom.js";

const stage = byId("stage");
const MOST_SCALE = 32;
const STEP = 1.5;
/** How many times its fitted size the sheet has, and which point of it, in shares, is in the stage's middle. */
let view = { zoom: 1, x: 0.5, y: 0.5 };
let sheet = null;

export const zoomButton = make("button", { id: "zoom", title: "Zoom (z, + and -)", onclick: () => toggleZoom() });
export const isZoomed = () => view.zoom > 1;
export const resetZoom = () => (view = { zoom: 1, x: 0.5, y: 0.5 });

/** `next` has the `element` to lay out, its `width` and `height` in the picture's pixels, and `onzoom`. */
export function setSheet(next) {
  sheet = next;
  layOut();
}

const fittedScale = () => Math.min(stage.clientWidth / sheet.width, stage.clientHeight / sheet.height);

function layOut() {
  if (!sheet?.element.isConnected) return;
  const scale = fittedScale() * view.zoom;
  const side = (start, length, axis, room) => {
    const size = sheet[length] * scale;
    const half = Math.min(0.5, room / size / 2);
    view[axis] = clamp(view[axis], half, 1 - half);
    Object.assign(sheet.element.style, { [length]: `${size}px`, [start]: `${room / 2 - view[axis] * size}px` });
  };
  side("left", "width", "x", stage.clientWidth);
  side("top", "height", "y", stage.clientHeight);
  sheet.element.classList.toggle("coarse", scale >= 4);
  stage.classList.toggle("zoomed", isZoomed());
  zoomButton.textContent = `${Math.round(100 * scale)}%`;
}

/** The point under `pointer` stays where it is; without one, the middle does. */
export function zoomTo(wanted, pointer) {
  if (!sheet?.element.isConnected) return;
  const [was, zoom] = [isZoomed(), clamp(wanted, 1, Math.max(4, MOST_SCALE / fittedScale()))];
  if (pointer) {
    const { left, top, width, height } = sheet.element.getBoundingClientRect();
    const moved = 1 - view.zoom / zoom;
    view.x += ((pointer.clientX - left) / width - view.x) * moved;
    view.y += ((pointer.clientY - top) / height - view.y) * moved;
  }
  view.zoom = zoom;
  layOut();
  if (isZoomed() && !was) sheet.onzoom();
}

export const stepZoom = (steps) => zoomTo(view.zoom * STEP ** steps);

/** Between all of the picture and its own size, or twice the fitted one if that is larger. */
export const toggleZoom = (pointer) => sheet && zoomTo(isZoomed() ? 1 : Math.max(2, 1 / fittedScale()), pointer);

new ResizeObserver(layOut).observe(stage);
stage.addEventListener("dblclick", toggleZoom);
stage.addEventListener(
  "wheel",
  (event) => {
    if (!sheet?.element.isConnected) return;
    event.preventDefault();
    zoomTo(view.zoom * STEP ** clamp(-event.deltaY / (event.deltaMode ? 3 : 100), -1, 1), event);
  },
  { passive: false },
);
let dragged = null;
stage.addEventListener("pointerdown", (event) => {
  dragged = isZoomed() && !event.button && event;
  if (dragged) stage.setPointerCapture(event.pointerId);
});
stage.addEventListener("pointermove", (event) => {
  if (!dragged || !sheet?.element.isConnected) return;
  view.x -= (event.clientX - dragged.clientX) / sheet.element.clientWidth;
  view.y -= (event.clientY - dragged.clientY) / sheet.element.clientHeight;
  dragged = event;
  layOut();
});
stage.addEventListener("lostpointercapture", () => (dragged = null));
