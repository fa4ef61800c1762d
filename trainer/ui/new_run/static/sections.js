// The folded part of the form, made from the recipe's schema.
import { element } from "/static/page.js";
import { valueAt } from "./draft.js";

const MOST_ITEMS_SHOWN = 20;
const TITLES = { "": "Run", lora: "LoRA" };

/** The schema marks its code with backticks. */
export function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export class Sections {
  /** Each brings one part of the form in line with the recipe's values. */
  #updates = [];

  constructor(root, fields, draft) {
    Object.assign(this, { root, draft });
    const loose = fields.filter(field => field.kind !== "section");
    root.append(this.#fold("", { help: "The run as a whole.", fields: loose }));
    for (const field of fields) if (field.kind === "section") root.append(this.#fold(field.name, field));
  }

  show(values) {
    for (const update of this.#updates) update(values);
  }

  /** Returns whether anything matches. */
  filter(text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    for (const field of this.root.querySelectorAll(".field")) {
      const about = `${field.dataset.field.replaceAll("_", " ")} ${field.dataset.field} ${field.textContent}`.toLowerCase();
      field.hidden = !words.every(word => about.includes(word));
    }
    for (const part of this.root.querySelectorAll("details, fieldset")) {
      part.hidden = words.length > 0 && !part.querySelector(".field:not([hidden])");
      if (part.matches("details")) part.open = words.length > 0 && !part.hidden;
    }
    return [...this.root.children].some(fold => !fold.hidden);
  }

  #fold(key, section) {
    const count = element("small", { class: "count" });
    const title = TITLES[key] ?? key[0].toUpperCase() + key.slice(1);
    const summary = element("summary", {}, title, element("small", {}, ...withCode(section.help)), count);
    const fold = element("details", key ? { "data-field": key } : {}, summary, element("div", { class: "said" }));
    if (section.is_optional) {
      const box = element("input", { type: "checkbox" });
      box.onchange = () => this.draft.change({ [key]: box.checked ? {} : null });
      this.#updates.push(values => (box.checked = valueAt(values, key) !== undefined));
      fold.append(element("label", { class: "inline" }, box, ` Use ${key}`));
    }
    fold.append(...section.fields.map(field => this.#field(key, field)));
    this.#updates.push(values => {
      const own = key ? valueAt(values, key) : values;
      const set = section.fields.filter(field => own?.[field.name] !== undefined).length;
      count.textContent = set ? `${set} set` : section.is_optional ? (own ? "on" : "off") : "";
    });
    return fold;
  }

  #field(parent, field) {
    const key = parent ? `${parent}.${field.name}` : field.name;
    if (field.kind === "sections") return this.#list(key, field);
    if (field.kind === "section") return this.#group(key, field.name, field.fields);
    const id = `key-${key}`;
    const control = controlFor(field, id);
    Object.assign(control.dataset, { key });
    control.setAttribute("aria-describedby", `${id}-said ${id}-help`);
    return element(
      "div",
      { class: "field", "data-field": key },
      element("label", { for: id }, field.name),
      control,
      ...(field.kind === "text" && field.choices.length ? [offered(control, field.choices)] : []),
      element("div", { class: "said", id: `${id}-said` }),
      element("p", { class: "note", id: `${id}-help` }, ...withCode(field.help)),
    );
  }

  #group(key, title, fields) {
    const inner = fields.map(field => this.#field(key, field));
    return element("fieldset", { "data-field": key }, element("legend", {}, title), element("div", { class: "said" }), ...inner);
  }

  #list(key, field) {
    const items = element("div");
    const more = element("small");
    const add = element("button", { class: "small" }, `Add to ${field.name}`);
    const count = () => valueAt(this.draft.reading.values, key)?.length ?? 0;
    add.onclick = async () => {
      await this.draft.change({ [`${key}.${count()}`]: {} });
      items.lastChild?.querySelector("input").focus();
    };
    this.#updates.push(() => {
      const shown = Math.min(count(), MOST_ITEMS_SHOWN);
      while (items.children.length > shown) items.lastChild.remove();
      while (items.children.length < shown) {
        const number = items.children.length + 1;
        const item = this.#group(`${key}.${number - 1}`, `${field.name} ${number}`, field.fields);
        const remove = element("button", { class: "small", "aria-label": `Remove ${field.name} ${number}` }, "Remove");
        remove.onclick = () => {
          add.focus();
          this.draft.change({ [item.dataset.field]: null });
        };
        item.append(remove);
        items.append(item);
      }
      more.textContent = count() > shown ? ` ${count() - shown} more are in the YAML.` : "";
    });
    return element("div", { class: "list", "data-field": key }, element("div", { class: "said" }), items, add, more);
  }
}

function controlFor(field, id) {
  if (field.kind === "lines") return element("textarea", { id, rows: 2, placeholder: "One a line" });
  if (field.kind === "text") {
    const title = `Takes ${field.takes.replaceAll("`", "")}`;
    return element("input", { id, placeholder: field.default, title, autocomplete: "off", spellcheck: false });
  }
  const unset = element("option", { value: "" }, field.default ? `${field.default} (default)` : "default");
  return element("select", { id }, unset, ...field.choices.map(choice => element("option", {}, choice)));
}

function offered(control, choices) {
  control.setAttribute("list", `${control.id}-choices`);
  return element("datalist", { id: `${control.id}-choices` }, ...choices.map(value => element("option", { value })));
}
