// Pictures of blobs, what stands in where there is none, and a recipe's crop over them.

import { make } from "./dom.js";
import { address, ask } from "./state.js";

export const THUMBNAIL = devicePixelRatio > 1.3 ? "sharp" : "small";
// The browser keeps pictures only until the page is loaded again, since their files may have gone by then.
const VISIT = Date.now().toString(36);

/** The address of a blob. `place` has `version` and `id`, and a blob without a column is the sample's media. */
export function blobAddress(path, place, blob, more = {}) {
  const column = blob.column === "media" ? null : blob.column;
  return address(path, { ...place, column, at: blob.at, stamp: blob.stamp, visit: VISIT, ...more });
}

/** The fields of an address that ask for a use's pixels. `crop` only keeps the browser from showing an earlier crop. */
export function useFields(use) {
  const box = [use.resized_width, use.resized_height, use.left, use.top, use.width, use.height];
  return { use: use.number, epoch: use.epoch, crop: [...box, use.flipped, use.start_frame, use.frames].join() };
}

export const blank = (sign, ...text) => make("div.blank", {}, make("b", {}, sign), make("span", {}, text));

export function broken(reason) {
  const element = blank("⚠", reason);
  element.classList.add("broken");
  element.title = reason;
  return element;
}

/** An image that gives way to the server's reason if it cannot be had. */
export function picture(url, attributes = {}) {
  const image = make("img", { alt: "", decoding: "async", ...attributes, src: url });
  image.addEventListener("error", async () => {
    if (!image.getAttribute("src")) return;
    const reason = await ask(image.src).catch((error) => error);
    image.replaceWith(broken(reason instanceof SyntaxError ? "This did not load. Reload the page." : reason.message));
  });
  return image;
}

export function thumbnail(place, blob) {
  if (blob.kind !== "image" && blob.kind !== "video") return blank("▦", blob.kind);
  return picture(blobAddress("/picture", place, blob, { size: THUMBNAIL }), { loading: "lazy" });
}

/** Browsers go on loading what has been removed from the page, and hold up the rest. */
export function stopLoading(parent) {
  for (const element of parent.querySelectorAll("img, video")) {
    element.removeAttribute("src");
    element.load?.();
  }
}

/** A use's output, or a box inside it, in the original's pixels. */
function boxOf({ width, height }, use, [left, top, wide, high] = [use.left, use.top, use.width, use.height]) {
  const [across, down] = [width / use.resized_width, height / use.resized_height];
  return { x: left * across, y: top * down, width: wide * across, height: high * down };
}

/** The box that holds a picture and, with `crop="pad"`, the bars of its use. */
export function extentOf(blob, use) {
  const box = use?.bars ? boxOf(blob, use) : { x: 0, y: 0, width: 0, height: 0 };
  const [x, y] = [Math.min(0, box.x), Math.min(0, box.y)];
  const [right, bottom] = [Math.max(blob.width, box.x + box.width), Math.max(blob.height, box.y + box.height)];
  return { x, y, width: right - x, height: bottom - y };
}

/** Puts a picture's element where it lies in its extent, which its parent fills. */
export function placed(element, blob, use) {
  const { x, y, width, height } = extentOf(blob, use);
  const shares = { left: -x / width, top: -y / height, width: blob.width / width, height: blob.height / height };
  for (const [side, share] of Object.entries(shares)) element.style[side] = `${100 * share}%`;
  return element;
}

/** An SVG is fitted into its box just as an image with `object-fit: contain` is. */
export function cropOver(blob, use) {
  const path = ({ x, y, width, height }) => `M${x} ${y}h${width}v${height}h${-width}Z`;
  const [extent, box] = [extentOf(blob, use), boxOf(blob, use)];
  return make(
    "svg.crop",
    { viewBox: Object.values(extent).join(" ") },
    make("path.outside", { d: path(extent) + path(box) }),
    use.bars && make("path", { d: path(box) + path(boxOf(blob, use, use.bars.inside)), fill: use.bars.colour }),
    make("rect", box),
  );
}

export const shapeOf = (use) => `${use.width}×${use.height}${use.frames > 1 ? `×${use.frames}` : ""}`;
