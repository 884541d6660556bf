// Names reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const health = fetch("health").then((response) => response.json());
let latest = null;

async function ask(file, query) {
  const response = await fetch(`predict?${query}`, { method: "POST", body: file });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function showScores(answer) {
  const values = typeof answer.value === "object" ? answer.value : { value: answer.value };
  // An object lists keys that are numbers in their own order.
  const entries = answer.top ? Object.entries(answer.top).sort((a, b) => b[1] - a[1]) : Object.entries(values);
  for (const [name, value] of entries) {
    const row = byId("scores").insertRow();
    row.appendChild(document.createElement("th")).textContent = name;
    if (answer.top) row.insertCell().appendChild(document.createElement("meter")).value = value;
    row.insertCell().textContent = answer.top ? `${(100 * value).toFixed(1)}%` : value;
  }
}

async function show(file) {
  if (!file) return;
  latest = file;
  byId("scores").replaceChildren();
  byId("figure").hidden = true;
  byId("status").textContent = "Looking…";
  try {
    const answer = await ask(file, (await health).classes ? "top=5" : "");
    if (latest !== file) return;
    byId("status").textContent = answer.unknown ? "Unknown: this is unlike the images that the model was trained on." : "";
    showScores(answer);
    const explained = await ask(file, "explain=true");
    if (latest !== file) return;
    byId("heat").src = explained.heat_map.image;
    byId("figure").hidden = false;
  } catch (error) {
    if (latest === file) byId("status").textContent = error.message;
  }
}

byId("file").addEventListener("change", (event) => show(event.target.files[0]));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  show(event.dataTransfer.files[0]);
});
