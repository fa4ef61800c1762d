// Find and replace. What is previewed is exactly what is saved, each caption only if it has not changed since.

import { act, element, request, showProblem } from "/static/page.js";
import { address, byId, counted, debounced, number } from "./common.js";

const MOST_PREVIEWED = 100;
const MOST_CHARACTERS_AT_ONCE = 1_000_000;

const dialog = byId("replace");
const form = dialog.querySelector("form");
const fields = form.elements;
const problems = form.querySelector(".problem");
let previewed = [];
let done = [];
let lastAsked = 0;

export function offerReplace(saveAll, refresh) {
  const previewSoon = debounced(preview, 200);
  byId("open-replace").onclick = async () => {
    await saveAll();
    dialog.showModal();
    preview();
  };
  form.oninput = () => {
    forgetPreview();
    previewSoon();
  };
  form.onsubmit = event => {
    event.preventDefault();
    if (previewed.length) act(byId("replace-all"), () => apply(previewed, false).then(() => refresh()), problems);
  };
  byId("replace-undo").onclick = () => {
    const reversed = done.map(edit => ({ ...edit, before: edit.after, after: edit.before }));
    act(byId("replace-undo"), () => apply(reversed, true).then(() => refresh()), problems);
  };
}

function forgetPreview() {
  previewed = [];
  byId("replace-all").disabled = true;
  return ++lastAsked;
}

async function preview() {
  const asked = forgetPreview();
  const [find, replace] = [fields.find.value, fields.replace.value];
  try {
    const options = { match_case: fields.match_case.checked, whole_words: fields.whole_words.checked };
    const { matches, edits } = await request("POST", address("replacements"), { find, replace, ...options });
    if (asked !== lastAsked) return;
    previewed = edits;
    problems.replaceChildren();
    byId("replace-all").disabled = !edits.length;
    const found = edits.length ? `${counted(matches, "match", "matches")} in ${counted(edits.length, "caption")}` : "Nothing would change.";
    show(find.trim() ? found : "Nothing changes until you have seen a preview here.", edits, ({ parts }) =>
      parts.flatMap((part, place) => (place % 2 ? [element("del", {}, part), element("ins", {}, replace)] : [part])));
  } catch (problem) {
    showProblem(problem, problems);
  }
}

async function apply(edits, isUndo) {
  const [saved, refused] = [[], []];
  byId("replace-state").textContent = `Saving ${counted(edits.length, "caption")}…`;
  try {
    for (const some of batches(edits)) {
      const outcomes = await request("POST", address("captions"), some.map(({ id, before, after }) => ({ id, before, after })));
      outcomes.forEach((outcome, place) => (outcome.state === "saved" ? saved : refused).push({ ...some[place], outcome }));
    }
  } finally {
    done = isUndo ? edits.filter(edit => ![...saved, ...refused].some(({ id }) => id === edit.id)) : saved;
    forgetPreview();
    byId("replace-undo").hidden = !done.length;
    (done.length ? byId("replace-undo") : fields.find).focus();
    const left = refused.length ? ` ${counted(refused.length, "was left as it is", "were left as they are")}:` : "";
    show(`${isUndo ? "Put back" : "Changed"} ${counted(saved.length, "caption")}.${left}`, refused, ({ outcome }) =>
      [outcome.state === "conflict" ? `It was changed elsewhere meanwhile, to “${outcome.text}”.` : outcome.reason]);
  }
}

/** A request has a size limit. */
function* batches(edits) {
  let [some, size] = [[], 0];
  for (const edit of edits) {
    some.push(edit);
    size += edit.before.length + edit.after.length + 50;
    if (size < MOST_CHARACTERS_AT_ONCE) continue;
    yield some;
    [some, size] = [[], 0];
  }
  if (some.length) yield some;
}

function show(state, edits, describe) {
  const rows = edits.slice(0, MOST_PREVIEWED).map(edit => element("li", {}, element("small", {}, edit.name), ...describe(edit)));
  if (edits.length > rows.length) rows.push(element("li", { class: "note" }, `And ${number(edits.length - rows.length)} more.`));
  byId("replace-state").textContent = state;
  byId("replace-preview").replaceChildren(...rows);
}
