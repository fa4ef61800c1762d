// What the screen's scripts share.

export const byId = id => document.getElementById(id);
export const given = byId("screen").dataset;

export const address = (name, values = {}) =>
  `/api/pictures/${name}?${new URLSearchParams({ folder: given.folder, ...values })}`;

export const number = count => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const wordsOf = problem => `${problem.message} ${problem.remedy ?? ""}`.trim();

/** Leaves an unchanged text alone, so that it stays selected and is not read aloud again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const drawn = new WeakMap();

/** Fills `list` anew only if `values` have changed, so that it keeps its focus and its scroll. */
export function setList(list, values, draw) {
  const key = JSON.stringify(values);
  if (drawn.get(list) === key) return;
  drawn.set(list, key);
  list.replaceChildren(...values.map(draw));
}

/** Runs `work` once the calls have paused. */
export function debounced(work, milliseconds) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, milliseconds);
  };
}

for (const button of document.querySelectorAll("[data-closes]")) button.onclick = () => button.closest("dialog").close();
