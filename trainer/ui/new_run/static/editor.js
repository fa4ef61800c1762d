// The YAML's box: a transparent textarea over a coloured copy of its text.
import { element } from "/static/page.js";

const KEY = /^(\s*(?:- +)?)([\w.]+:)(?=\s|$)/;
const UP_TO_COMMENT = /^(?:'[^']*'|"[^"]*"|[^#'"]|(?<=\S)#|'(?![^']*')|"(?![^"]*"))*/;

export class Editor {
  constructor(root) {
    this.root = root;
    this.box = root.querySelector("textarea");
    this.copy = root.querySelector("pre");
    this.lines = [];
  }

  /** Only the lines that changed are made anew. If the form changed them, they are shown and flash. */
  paint() {
    const [old, lines] = [this.lines, this.box.value.split("\n")];
    let [start, tail] = [0, 0];
    const shared = Math.min(old.length, lines.length);
    while (start < shared && old[start] === lines[start]) start++;
    while (start + tail < shared && old.at(-1 - tail) === lines.at(-1 - tail)) tail++;
    const rows = [...this.copy.children];
    rows.slice(start, old.length - tail).forEach(row => row.remove());
    const made = lines.slice(start, lines.length - tail).map(coloured);
    for (const row of made) this.copy.insertBefore(row, rows[old.length - tail] ?? null);
    this.lines = lines;
    if (document.activeElement === this.box || !old.length) return;
    const known = new Set(old);
    const fresh = made.filter((_, index) => !known.has(lines[start + index]));
    for (const row of fresh) row.classList.add("fresh");
    if (fresh.length) this.#reveal(fresh[0]);
  }

  mark(lineNumbers) {
    [...this.copy.children].forEach((row, index) => row.classList.toggle("faulty", lineNumbers.includes(index + 1)));
  }

  goTo(line = 1) {
    const end = this.lines.slice(0, line).join("\n").length;
    this.box.setSelectionRange(end, end);
    this.box.focus({ preventScroll: true });
    this.copy.children[line - 1]?.scrollIntoView({ block: "center", inline: "start" });
  }

  /** Scrolls the box alone, never the page under someone who is typing. */
  #reveal(row) {
    const top = row.offsetTop - this.root.scrollTop;
    if (top < 0 || top + row.offsetHeight > this.root.clientHeight) this.root.scrollTop = row.offsetTop - 40;
  }
}

function coloured(line) {
  const code = line.match(UP_TO_COMMENT)[0];
  const [whole, indent, key] = code.match(KEY) ?? ["", "", ""];
  return element("div", {}, indent, element("b", {}, key), code.slice(whole.length), element("i", {}, line.slice(code.length)));
}
