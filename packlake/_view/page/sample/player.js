// A video with one position for playing, stepping and the slider. While it rests, the loader's own frame is shown.

import { clamp, fill, make, number } from "../dom.js";
import { broken, picture } from "../pictures.js";
import { ask } from "../state.js";

const PLAYS_H264 = make("video").canPlayType('video/mp4; codecs="avc1.42c01f"') !== "";
const SLACK_SECONDS = 0.002;
let hasSound = false;

/**
 * Makes the player of a video, and returns its controls.
 *
 * `film` has `frames`; their common `step` or each one's `seconds`; `segmentSeconds`; `aspect`; `sound`; `stored`, the
 * address of a file that a browser may play, if any; and `still(frame)` and `segment(fields)`, which give addresses.
 * A segment is a few seconds that the server converts at a time.
 * `screen` is the element to show it in. Playing that starts within `first` and `last` repeats those frames.
 */
export function makePlayer(film, screen, [first, last] = [0, film.frames - 1]) {
  const timeOf = (at) => film.seconds?.[at] ?? at * film.step;
  const segmentOf = (at) => Math.floor(timeOf(at) / film.segmentSeconds);
  let [frame, playing, loop, stored] = [first, false, [first, last], film.stored];
  let [video, loading, ended] = [null, false, false];

  function frameAt(seconds) {
    let [low, high] = [0, film.frames - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (timeOf(middle) <= seconds + SLACK_SECONDS) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  function tell(at) {
    frame = slider.value = at;
    if (document.activeElement !== box || !playing) box.value = at;
    clock.value = `of ${number(film.frames)} · ${timeOf(at).toFixed(2)} s`;
    button.textContent = playing ? "Pause" : "Play";
    sound.hidden = !stored && !film.sound;
    note.textContent = stored ? "" : "Converted to play";
  }

  function release(element) {
    element?.removeAttribute("src");
    element?.load();
  }

  /** One frame is asked for at a time, and always the latest that is wanted. */
  function showStill() {
    screen.classList.add("stale");
    if (loading) return;
    loading = true;
    const url = film.still(frame);
    const image = picture(url);
    const done = () => {
      loading = false;
      if (playing || ended) return;
      fill(screen, image);
      if (film.still(frame) !== url) return showStill();
      screen.classList.remove("stale");
    };
    for (const event of ["load", "error"]) image.addEventListener(event, done);
  }

  function rest(at) {
    playing = false;
    video?.pause();
    tell(clamp(at, 0, film.frames - 1));
    showStill();
  }

  function playFrom(at, segment = segmentOf(at)) {
    const url = stored ?? film.segment({ segment, h264: PLAYS_H264 && 1 });
    playing = true;
    tell(at);
    if (!screen.querySelector("video")) screen.classList.add("stale");
    if (video?.getAttribute("src") !== url) video = load(url, stored ? null : segment);
    else if (video.readyState) video.dispatchEvent(new Event("loadedmetadata"));
  }

  /** `segment` is null for the stored file. The last picture stays until the new video has one. */
  function load(url, segment) {
    const before = video;
    const element = make("video", { playsinline: "", preload: "auto", src: url });
    const on = (event, listener) => element.addEventListener(event, () => element === video && !ended && listener());
    /** The sample's time at which the element's own is 0. */
    let origin = segment === null ? null : segment * film.segmentSeconds;
    const follow = (_, { mediaTime }) => {
      if (element !== video || ended) return;
      element.requestVideoFrameCallback(follow);
      if (!playing || element.seeking) return;
      const at = frameAt(origin + mediaTime);
      if (at > loop[1]) playFrom(loop[0]);
      else tell(at);
    };
    const fail = async () => {
      if (segment === null) {
        stored = null;
        return playing ? playFrom(frame) : tell(frame);
      }
      const reason = await ask(url).catch((error) => error);
      playing = false;
      video = null;
      tell(frame);
      const text =
        reason instanceof SyntaxError ? "This browser cannot play it. The slider shows its frames." : reason.message;
      fill(screen, broken(text)).classList.remove("stale");
    };
    on("error", fail);
    on("loadedmetadata", () => {
      // A browser may play the sound alone, another track, or the picture without its crop or turn.
      const aspect = element.videoWidth / element.videoHeight;
      if (segment === null && !(Math.abs(Math.log(aspect / film.aspect)) < 0.01)) return fail();
      origin ??= -element.currentTime;
      element.muted = !hasSound;
      if (!playing) return;
      element.currentTime = Math.max(0, timeOf(frame) - origin + SLACK_SECONDS / 2);
      if (segment !== null && segment < segmentOf(loop[1])) {
        const next = film.segment({ segment: segment + 1, h264: PLAYS_H264 && 1 });
        fetch(next, { headers: { Range: "bytes=0-0" } }).catch(() => {}); // so that it is converted by then
      }
    });
    on("seeked", () => {
      if (!playing) return;
      if (!element.isConnected) fill(screen, element);
      screen.classList.remove("stale");
      release(before);
      element.play().catch(({ name }) => name === "NotAllowedError" && rest(frame));
    });
    on("ended", () => {
      if (!playing) return;
      if (segment === null || segment >= segmentOf(loop[1])) playFrom(loop[0]);
      else playFrom(frameAt((segment + 1) * film.segmentSeconds - SLACK_SECONDS), segment + 1);
    });
    element.requestVideoFrameCallback(follow);
    return element;
  }

  function toggle() {
    if (playing) return rest(frame);
    loop = frame >= first && frame <= last ? [first, last] : [0, film.frames - 1];
    playFrom(frame < loop[1] ? frame : loop[0]);
  }

  const step = (frames) => rest(frame + frames);
  const limits = { min: 0, max: film.frames - 1 };
  const button = make("button.play", { title: "Play or pause (Space)", onclick: toggle });
  const slider = make("input", {
    type: "range",
    "aria-label": "Frame",
    ...limits,
    oninput: () => rest(slider.valueAsNumber),
  });
  const box = make("input", {
    type: "number",
    ...limits,
    onfocus: () => playing && rest(frame),
    onchange: () => rest(Math.round(box.valueAsNumber) || 0),
  });
  const [clock, note] = [make("output.faint"), make("span.faint")];
  const onchange = ({ target }) => {
    hasSound = target.checked;
    if (video) video.muted = !hasSound;
  };
  const sound = make(
    "label",
    {},
    make("input", { type: "checkbox", checked: hasSound ? "" : null, onchange }),
    "Sound",
  );
  const stepper = (sign, frames, title) =>
    make("button.step", { title, "aria-label": title, onclick: () => step(frames) }, sign);
  const steps = make(
    "span.group",
    {},
    button,
    stepper("‹", -1, "Previous frame (,)"),
    stepper("›", 1, "Next frame (.)"),
  );
  return {
    controls: make("div.frames", {}, steps, slider, make("label", {}, "Frame", box, clock), sound, note),
    toggle,
    step,
    start: (at) => (at === undefined ? playFrom(first) : rest(at)),
    /** The frame at which it rests, if it does. */
    resting: () => (playing ? undefined : frame),
    refresh: () => playing || showStill(),
    end() {
      ended = true;
      release(video);
    },
  };
}
