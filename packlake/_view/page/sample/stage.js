// One blob, large: a picture, a video, or the list of a file's tensors.

import { byId, byteSize, counted, fill, make, number } from "../dom.js";
import {
  THUMBNAIL,
  blank,
  blobAddress,
  broken,
  cropOver,
  extentOf,
  picture,
  placed,
  stopLoading,
  useFields,
} from "../pictures.js";
import { makePlayer } from "./player.js";
import { ask } from "../state.js";
import { isZoomed, setSheet, stepZoom, toggleZoom, zoomButton, zoomTo } from "./zoom.js";

const stage = byId("stage");
const tools = byId("stage-tools");
/** These stay as they are from sample to sample. */
const wanted = { overlay: false, batch: false };
let player = null;

export function clearStage() {
  player?.end();
  player = null;
  stopLoading(stage);
  setSheet(null);
  fill(stage);
  fill(tools);
}

/** The function that a key runs on the stage, if any. */
export function stageActionFor({ key }) {
  const flip = (name) => () => tools.querySelector(`input[name=${name}]`)?.click();
  return {
    ...(player && { " ": player.toggle, ",": () => player.step(-1), ".": () => player.step(1) }),
    z: () => toggleZoom(),
    "+": () => stepZoom(1),
    "=": () => stepZoom(1),
    "-": () => stepZoom(-1),
    0: () => zoomTo(1),
    o: flip("overlay"),
    b: flip("batch"),
  }[key];
}

const isPicture = (blob) => !blob.error && (blob.kind === "image" || blob.kind === "video");
const sizeOf = ({ width, height }) => `${width}×${height}`;

/**
 * `shown` has the sample's `place`, the `blob` to show, the sample's own blob as `media`, `segmentSeconds`, and with a
 * recipe one `use`, with its `number` and `epoch`. `frame` is where a video is to rest; without it, it plays.
 */
export function showBlob(shown, frame) {
  const { place, blob } = shown;
  clearStage();
  const isRange = Number.isInteger(blob.start_frame);
  const ends = isRange && [blob.start_frame, blob.start_frame + blob.frames - 1].map(number);
  const frames = isRange
    ? `frames ${ends.join(" to ")} of the file`
    : blob.kind === "video" && counted(blob.frames, "frame");
  const facts = [blob.format, blob.width && sizeOf(blob), frames, byteSize(blob.bytes)];
  const about = make("span.faint", {}, facts.filter(Boolean).join(" · "));
  if (blob.error) {
    fill(stage, broken(blob.error));
    fill(tools, about);
    return;
  }
  const saved = isRange ? "Save this range" : "Save the original";
  const save = make("a", { href: blobAddress("/blob", place, blob), download: "" }, saved);
  const { before, after, sheet } = isPicture(blob) ? showPicture(shown, frame) : showTensors(blob);
  fill(tools, before, about, after, save);
  setSheet(sheet); // now that the tools have taken their room
}

function showTensors({ tensors = [] }) {
  const row = ({ name, dtype, shape }) =>
    make(
      "tr",
      {},
      [name, String(dtype), JSON.stringify(shape)].map((text) => make("td", {}, text)),
    );
  fill(stage, blank("▦", counted(tensors.length, "tensor"), make("table", {}, tensors.slice(0, 200).map(row))));
  return {};
}

/** How a blob is shown with the ticked choices: the `asked` blob and its `fields`, and the answer's `shape`. */
function presentationOf({ blob, media, use }) {
  const column = use?.columns.find(({ column: name, at }) => name === blob.column && at === (blob.at ?? 0));
  const offers = {
    overlay: blob !== media && isPicture(media),
    batch: Boolean(use) && isPicture(media) && (blob === media || Boolean(column)),
  };
  if (offers.batch && wanted.batch) {
    const fields = { ...useFields(use), ...(blob !== media && { key: column.key, nth: column.at }) };
    const size = blob === media || column.aligned ? use : blob;
    const shape = { width: size.width, height: size.height, frames: use.frames, step: 1 / (use.fps || 1) };
    shape.sound = use.sound && media.sound;
    const isFilm = use.frames > 1 && blob.kind === "video";
    return { offers: { batch: true }, asked: media, fields, shape, isFilm, isLoose: size === blob };
  }
  const aligned = offers.overlay && (wanted.overlay ? "over" : column?.aligned && "alone");
  const shape = aligned ? media : blob;
  const isFilm = shape.kind === "video" && (aligned !== "alone" || blob.kind === "video");
  return { offers, asked: blob, fields: { aligned }, shape, isFilm, use: shape === media ? use : undefined };
}

function showPicture(shown, frame) {
  const { place, blob, media, segmentSeconds } = shown;
  const { offers, asked, fields, shape, isFilm, isLoose, use } = presentationOf(shown);
  const at = (path, more) => blobAddress(path, place, asked, { ...fields, ...more });
  const still = (number) => at("/picture", { size: isZoomed() ? "full" : "large", frame: number });
  const isPlain = !fields.aligned && fields.use === undefined;
  // The browser has the thumbnail already, so something is there at once.
  const early = isPlain && make("img", { alt: "", src: at("/picture", { size: THUMBNAIL }) });
  const screen = placed(make(isLoose ? "div.screen.loose" : "div.screen", {}, early), shape, use);
  const element = make("div.sheet", {}, screen, use && cropOver(shape, use));
  element.classList.toggle("batch", fields.use !== undefined);
  const showStill = () => {
    const image = picture(still());
    screen.append(image);
    const removeEarlier = () => {
      while (image.previousSibling) image.previousSibling.remove();
    };
    for (const event of ["load", "error"]) image.addEventListener(event, removeEarlier);
  };
  fill(stage, element);
  if (isFilm) {
    const stored = isPlain && blob.playable ? at("/blob") : null;
    const film = {
      ...shape,
      segmentSeconds,
      aspect: shape.width / shape.height,
      stored,
      still,
      segment: (more) => at("/blob", more),
    };
    player = makePlayer(film, screen, use?.last_frame === undefined ? undefined : [use.start_frame, use.last_frame]);
    player.start(frame);
  } else showStill();
  const sheet = { ...extentOf(shape, use), element, onzoom: isFilm ? player.refresh : showStill };

  const choice = (name, label, key) => {
    const onchange = ({ target }) => {
      const hadFocus = document.activeElement === target;
      wanted[name] = target.checked;
      showBlob(shown, presentationOf(shown).shape === shape ? player?.resting() : undefined);
      if (hadFocus) tools.querySelector(`input[name=${name}]`).focus();
    };
    const box = make("input", { type: "checkbox", name, checked: wanted[name] ? "" : null, onchange });
    return offers[name] && make("label", { title: `Key: ${key}` }, box, label);
  };
  const choices = [choice("overlay", "Lay over the sample", "o"), choice("batch", "As in the batch", "b")];
  const notes = blob !== media && fields.use === undefined && notesOn(blob, media, fields.aligned, at("/attached"));
  return { before: [player?.controls, notes], after: [zoomButton, choices], sheet };
}

/** Says where an attached picture is not shown as it is stored. */
function notesOn(blob, media, aligned, url) {
  const element = make("p.note", { hidden: "" });
  const tell = ({ note, turned }) => {
    const [width, height] = turned ? [blob.height, blob.width] : [blob.width, blob.height];
    const isStretched =
      aligned &&
      Math.abs(width * media.height - height * media.width) > Math.max(width, height, media.width, media.height);
    const notes = [
      turned && "It is turned with its photo, as the loader turns it.",
      isStretched &&
        `It has another ratio than the sample's ${sizeOf(media)}, and is stretched as the loader stretches it.`,
      note,
    ];
    element.textContent = notes.filter(Boolean).join(" ");
    element.hidden = !element.textContent;
  };
  ask(url).then(tell, () => {}); // the picture says what is wrong
  return element;
}
