"use strict";
// Names come from users' files, so they are only ever set as text.
const { texts, rows } = JSON.parse(document.getElementById("data").textContent);
const MOST_FOUND = 200, ENDS = 4;
const LINKS = { operand: "takes it from its operand", reader: "its reader needs it so", peer: "is read beside it" };

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const quiet = (text) => element("span", { className: "quiet" }, text);

function valueAt(id) {
  const row = rows[id], origins = new Map();
  const [op, name, layer, shape, placement, file] = row.slice(0, 6).map((code) => texts[code]);
  for (let i = 7; i < row.length; i += 3) {
    origins.set(texts[row[i]], { how: texts[row[i + 1]], source: row[i + 2] ? id - row[i + 2] : null });
  }
  return { id, op, name, layer, shape, placement, origins, place: file + row[6] };
}

const isPort = (op) => op === "data" || op === "parameter";
const title = ({ op, name }) => (!name ? op : isPort(op) ? name : `${op} (${name})`);

function label(value) {
  return [title(value), " ", element("code", {}, value.placement), quiet(` ${value.shape} ${value.layer}`)];
}

function step(value, axis) {
  const { how, source } = value.origins.get(axis);
  const link = element("a", { href: `#value-${value.id}`, title: value.place }, title(value));
  const remark = source === null ? ` set by ${how}` : how === "operand" ? "" : ` (${LINKS[how]})`;
  return element("li", {}, link, ...label(value).slice(1), element("b", {}, remark));
}

function chain(value, axis) {
  const values = [];
  for (let id = value.id; id !== null; id = values.at(-1).origins.get(axis).source) values.push(valueAt(id));
  values.reverse();
  const steps = (part) => part.map((each) => step(each, axis));
  if (values.length <= 2 * ENDS + 1) return element("ol", {}, ...steps(values));
  const middle = values.slice(ENDS, -ENDS);
  const gap = element("li", {}, element("button", { className: "all" }, `${middle.length} more ops`));
  gap.onclick = () => gap.replaceWith(...steps(middle));
  return element("ol", {}, ...steps(values.slice(0, ENDS)), gap, ...steps(values.slice(-ENDS)));
}

function show(id) {
  const value = valueAt(id);
  const parts = [element("p", {}, element("b", {}, title(value)), ...label(value).slice(1))];
  parts.push(element("p", {}, quiet(`${value.op} at ${value.place}`)));
  for (const axis of value.origins.keys()) parts.push(element("h3", {}, `Over ${axis}`), chain(value, axis));
  if (!value.origins.size) parts.push(element("h3", {}, "No annotation's split reaches this value."));
  document.getElementById("chain").replaceChildren(...parts);
  for (const link of document.querySelectorAll("#found a")) link.className = link.hash === `#value-${id}` ? "chosen" : "";
}

let searchable;
function find(query) {
  searchable ??= rows.map((row) => `${row.slice(0, 5).map((code) => texts[code]).join(" ")} ${row[6]}`.toLowerCase());
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = (id) => words.every((word) => searchable[id].includes(word));
  const isComputed = (id) => rows[id].length > 7 && !isPort(texts[rows[id][0]]);
  const computed = words.length ? [] : [...rows.keys()].filter(isComputed);
  const ids = computed.length ? computed : [...rows.keys()].filter(fits);
  const links = ids.slice(0, MOST_FOUND).map((id) => element("a", { href: `#value-${id}` }, ...label(valueAt(id))));
  const rest = ids.length > MOST_FOUND ? `${ids.length - MOST_FOUND} more; type to narrow them down` : "";
  document.getElementById("found").replaceChildren(...links, element("p", {}, quiet(ids.length ? rest : "No value matches.")));
  return ids;
}

function followLink() {
  const id = Number(location.hash.match(/^#value-(\d+)$/)?.[1]);
  if (!(id in rows)) return;
  show(id);
  document.getElementById("values").scrollIntoView({ block: "nearest" });
}

for (const button of document.querySelectorAll(".table > button")) {
  button.parentNode.classList.add("short");
  button.onclick = () => button.parentNode.classList.remove("short");
}
if (rows.length) {
  document.querySelector("#values input").oninput = (event) => find(event.target.value);
  const first = find("").slice(0, MOST_FOUND);
  const inherited = (id) => [...valueAt(id).origins.values()].filter(({ source }) => source !== null).length;
  show(first.reduce((best, id) => (inherited(id) > inherited(best) ? id : best)));
  addEventListener("hashchange", followLink);
  // A second click on a link changes no hash.
  addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && followLink());
  followLink();
}
