// One blob, large: a picture, a video, or the list of a file's tensors.

import { byId, byteSize, clock, counted, fill, make, number } from "./dom.js";
import { THUMBNAIL, blank, blobAddress, broken, cropOver, picture, stopLoading } from "./pictures.js";

const stage = byId("stage");
const tools = byId("stage-tools");
const PLAYS_H264 = make("video").canPlayType('video/mp4; codecs="avc1.42c01f"') !== "";

export function clearStage() {
  stopLoading(stage);
  fill(stage);
  fill(tools);
}

/** `media` is the sample's own blob, and `use` one of a recipe's uses of it. */
export function showBlob(place, blob, media, use) {
  clearStage();
  const size = blob.width && `${blob.width}×${blob.height}`;
  const facts = [blob.format, size, blob.kind === "video" && counted(blob.frames, "frame"), byteSize(blob.bytes)];
  const about = make("span.faint", {}, facts.filter(Boolean).join(" · "));
  const save = make("a", { href: blobAddress("/blob", place, blob), download: "" }, "Save the original");
  if (blob.error) {
    fill(stage, broken(blob.error));
    fill(tools, about, make("span"));
    return;
  }
  const crop = blob === media && use && cropOver(blob, use);
  const show = { image: showImage, video: showVideo }[blob.kind] ?? showTensors;
  fill(tools, about, show({ place, blob, media, use, crop }), save);
}

function showTensors({ blob }) {
  const row = ({ name, dtype, shape }) =>
    make("tr", {}, [name, String(dtype), JSON.stringify(shape)].map((text) => make("td", {}, text)));
  const tensors = blob.tensors ?? [];
  fill(stage, blank("▦", counted(tensors.length, "tensor"), make("table", {}, tensors.slice(0, 200).map(row))));
}

function large(place, blob, more) {
  const coarse = Math.max(blob.width, blob.height) <= 128;
  return picture(blobAddress("/picture", place, blob, { size: "large", ...more }), coarse ? { class: "coarse" } : {});
}

function showImage({ place, blob, media, crop }) {
  const image = large(place, blob);
  // The browser has the thumbnail already, so something is there at once.
  const early = make("img", { alt: "", src: blobAddress("/picture", place, blob, { size: THUMBNAIL }) });
  for (const event of ["load", "error"]) image.addEventListener(event, () => early.remove());
  fill(stage, early, image, crop);
  const alike = Math.abs(Math.log(blob.width / blob.height / (media.width / media.height))) < 0.02;
  if (blob === media || media.kind !== "image" || media.error || !alike) return null;
  const onchange = ({ target }) => {
    image.classList.toggle("over", target.checked);
    fill(stage, target.checked && large(place, media), image);
  };
  return make("label", {}, make("input", { type: "checkbox", onchange }), "Lay over the sample");
}

function showVideo({ place, blob, use, crop }) {
  const poster = blobAddress("/picture", place, blob, { size: THUMBNAIL });
  const video = make("video", { controls: "", autoplay: "", loop: "", playsinline: "", poster });
  video.muted = true;
  const start = crop ? use.start_seconds : 0;
  const note = make("span.faint");
  const partOf = (at) => make("option", { value: at }, `from ${clock(at * blob.part_seconds)}`);
  const parts = make("select", { "aria-label": "Part", hidden: "", onchange: () => convert(parts.value, 0) });
  let converted = false;

  function play(url, seconds) {
    video.src = seconds ? `${url}#t=${seconds}` : url;
    fill(stage, video, crop);
  }
  function convert(part, seconds) {
    if (!converted) fill(parts, Array.from({ length: blob.parts }, (_, at) => partOf(at)));
    converted = true;
    parts.value = part;
    parts.hidden = blob.parts < 2;
    note.textContent = "Converted for this browser, without sound";
    play(blobAddress("/blob", place, blob, { part, h264: PLAYS_H264 && 1 }), seconds);
  }
  async function fallBack() {
    if (!video.getAttribute("src")) return;
    if (!converted) return convert(Math.floor(start / blob.part_seconds), start % blob.part_seconds);
    const reply = await fetch(video.src).then((one) => one.json()).catch(() => ({}));
    video.replaceWith(broken(reply.error ?? "This browser cannot play it. The slider shows its frames."));
  }
  video.addEventListener("error", fallBack);
  // A browser that knows the sound's codec but not the picture's plays the sound alone.
  video.addEventListener("loadedmetadata", () => video.videoWidth || fallBack());
  play(blobAddress("/blob", place, blob), start);
  if (!blob.playable) fallBack();

  const back = make("button", { hidden: "" }, "Play");
  back.addEventListener("click", () => {
    back.hidden = true;
    fill(stage, video, crop);
    video.play().catch(() => {});
  });
  const slider = frameSlider(blob.frames, (frame) => large(place, blob, { frame }), (image) => {
    if (!back.isConnected) return;
    back.hidden = false;
    fill(stage, image, crop);
  });
  return [note, parts, slider, back];
}

/** Single frames as the loader decodes them. One is asked for at a time, and always the latest that is wanted. */
function frameSlider(frames, load, show) {
  const slider = make("input", { type: "range", min: 0, max: frames - 1, value: 0 });
  const shown = make("output");
  let loading = false;
  function update() {
    shown.value = number(slider.valueAsNumber);
    if (loading) return;
    loading = true;
    const frame = slider.value;
    const image = load(frame);
    const done = () => {
      loading = false;
      show(image);
      if (slider.value !== frame) update();
    };
    for (const event of ["load", "error"]) image.addEventListener(event, done);
  }
  slider.addEventListener("input", update);
  return make("label.frames", {}, "Frame", slider, shown);
}
