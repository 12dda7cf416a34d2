// Pictures of blobs, what stands in where there is none, and a recipe's crop over them.

import { make } from "./dom.js";
import { address, ask } from "./state.js";

export const THUMBNAIL = devicePixelRatio > 1.3 ? "sharp" : "small";
// The browser keeps pictures only until the page is loaded again, since their files may have gone by then.
const VISIT = Date.now().toString(36);

/** `place` has `version` and `id`. A blob without a column is the sample's media. */
export function blobAddress(path, place, blob, more = {}) {
  const column = blob.column === "media" ? null : blob.column;
  return address(path, { ...place, column, at: blob.at, stamp: blob.stamp, visit: VISIT, ...more });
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

/** In the original's pixels. An SVG is fitted into its box just as an image with `object-fit: contain` is. */
export function cropOver({ width, height }, use) {
  const [across, down] = [width / use.resized_width, height / use.resized_height];
  const box = { x: use.left * across, y: use.top * down, width: use.width * across, height: use.height * down };
  const outside = `M0 0H${width}V${height}H0Z M${box.x} ${box.y}h${box.width}v${box.height}h${-box.width}Z`;
  return make("svg.crop", { viewBox: `0 0 ${width} ${height}` }, make("path", { d: outside }), make("rect", box));
}

export const shapeOf = (use) => `${use.width}×${use.height}${use.frames > 1 ? `×${use.frames}` : ""}`;
