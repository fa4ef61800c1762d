// What is said of the folder as a whole.

import { element } from "/static/page.js";
import { byId, counted, number, setList, setText } from "./common.js";

const BUCKET_SIDE = 26;

export function drawOverview(view, onRestore) {
  const { all, uncaptioned } = view.counts;
  for (const part of document.querySelectorAll("[data-needs-pictures]")) part.hidden = !all;
  byId("nothing").hidden = all > 0;
  byId("masks-choice").hidden = !view.masks;
  for (const [name, count] of Object.entries(view.counts)) setText(byId(`count-${name}`), number(count));
  const totals = [counted(all, "picture"), all && `${number(all - uncaptioned)} captioned`, view.errors && `${number(view.errors)} to fix before training`];
  setText(byId("totals"), totals.filter(Boolean).join(" · "));
  setText(byId("checking"), view.waiting ? `checked ${number(all - view.waiting)} of ${number(all)}…` : "");
  setText(byId("caption-advice"), uncaptioned
    ? `${counted(uncaptioned, "picture has", "pictures have")} no caption. Have a model write them, type your own, or train with one prompt for them all.`
    : "Every picture has a caption. Each should describe what may vary, such as the pose and the background.");
  byId("open-captioning").classList.toggle("primary", uncaptioned > 0);
  setList(byId("buckets"), view.buckets, bucket);
  drawLines("problems", view.problems, count => `${counted(count, "problem")} in this folder would stop a run`);
  drawLines("notes", view.notes, count => counted(count, "note"));
  drawLines("skipped", view.skipped, count => `${number(count)} left out of training`);
  drawDetails("removed", `${number(view.removed.length)} removed`, view.removed, ({ name, ticket }) => {
    const button = element("button", { class: "small", "aria-label": `Put back ${name}` }, "Put back");
    button.onclick = () => onRestore(button, ticket);
    return element("li", {}, button, " ", name);
  });
}

function bucket({ width, height, count }) {
  const scale = BUCKET_SIDE / Math.sqrt(width * height);
  const shape = element("i", { style: `width: ${width * scale}px; height: ${height * scale}px` });
  return element("li", {}, shape, element("span", {}, element("b", {}, number(count)), element("small", {}, ` at ${width}×${height}`)));
}

function drawLines(id, { count, first }, title) {
  const lines = count > first.length ? [...first, `And ${number(count - first.length)} more.`] : first;
  drawDetails(id, title(count), lines, line => element("li", {}, line));
}

function drawDetails(id, title, values, draw) {
  byId(id).hidden = !values.length;
  setText(byId(id).querySelector("summary"), title);
  setList(byId(id).querySelector("ul"), values, draw);
}
