// The model and resolution that the crops are shown for. The browser remembers them.

import { element, request, showProblem } from "/static/page.js";
import { byId } from "./common.js";

const REMEMBERED = "fitbooth-crops";
const USUAL = { model: "", resolution: 1024, multiple: 16 };
const chosen = { ...USUAL, ...JSON.parse(localStorage.getItem(REMEMBERED)) };
// The New run screen's link gives its recipe's resolution.
chosen.resolution = Number(new URLSearchParams(location.search).get("resolution")) || chosen.resolution;

export const sizing = () => ({ resolution: chosen.resolution, multiple: chosen.multiple, masks: byId("masks").checked });

export async function offerSizing(onChange) {
  const choose = values => {
    localStorage.setItem(REMEMBERED, JSON.stringify(Object.assign(chosen, values)));
    byId("resolution").value = chosen.resolution;
    onChange();
  };
  const [select, resolution] = [byId("model"), byId("resolution")];
  resolution.value = chosen.resolution;
  resolution.onchange = () => resolution.reportValidity() && choose({ resolution: resolution.valueAsNumber });
  byId("masks").onchange = onChange;
  const usual = select.options[0];
  if (chosen.model) select.append(element("option", { selected: "" }, chosen.model));
  const models = await request("GET", "/api/pictures/models").catch(problem => (problem.status && showProblem(problem), []));
  if (models.length) select.replaceChildren(usual, ...models.map(model => element("option", {}, model.title)));
  select.value = chosen.model;
  select.onchange = () => {
    const model = models.find(({ title }) => title === select.value);
    choose(model ? { model: model.title, resolution: model.resolution, multiple: model.multiple } : USUAL);
  };
}
