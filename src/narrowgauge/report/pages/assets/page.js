// Joins the parts: one selected layer, shown in the table, the graph and the detail.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const tables = [...document.querySelectorAll(".table")].map((root) => new DataTable(root));

class Explorer {
  constructor(layers, table) {
    Object.assign(this, { layers, table });
    const labels = table.rows.map(({ cells }) => {
      return { name: cells[0].textContent, type: cells[1].textContent };
    });
    if (layers.graph) {
      this.graph = new GraphView(byId("graph"), layers.graph, labels, (at) => this.select(at));
      const colour = (at) => this.graph.colour(layers.colourings[at], byId("legend"));
      byId("colouring").addEventListener("change", (event) => colour(event.target.value));
      colour(byId("colouring").querySelector(":checked").value);
      this.stepWithArrows(byId("graph"), () => table.rows);
    } else {
      byId("graph").textContent = "The graph is left out: it is too large, or fast-sugiyama is not installed.";
    }
    table.body.addEventListener("click", (event) => this.select(event.target.closest("tr").position));
    this.stepWithArrows(table.root.querySelector(".scroll"), () => table.visible);
    this.select(layers.first);
  }

  stepWithArrows(element, rowsInOrder) {
    element.addEventListener("keydown", (event) => {
      const rows = rowsInOrder();
      const now = rows.indexOf(this.table.rows[this.selected]);
      const next = { ArrowDown: now + 1, ArrowUp: now - 1, Home: 0, End: rows.length - 1 }[event.key];
      if (!rows[next]) return;
      event.preventDefault();
      this.select(rows[next].position);
    });
  }

  select(position) {
    this.selected = position;
    this.table.reveal(position);
    this.graph?.reveal(position);
    const cells = [...this.table.rows[position].cells].map((cell, at) => {
      return [this.table.headings[at].textContent, cell.textContent];
    });
    const facts = [...cells.slice(1), ...this.layers.details[position]].map(([name, text]) => {
      const className = text.length > 22 ? "long" : "";
      return html("div", { className }, html("dt", {}, name), html("dd", {}, text));
    });
    byId("detail").querySelector("h3").textContent = cells[0][1];
    byId("detail").querySelector("dl").replaceChildren(...facts);
    this.drawHistogram();
  }

  drawHistogram() {
    const histogram = this.layers.histograms[this.selected];
    const range = this.layers.ranges[this.selected];
    byId("histogram").hidden = !histogram;
    const caption = histogram ? plotHistogram(byId("histogram"), histogram, range) : "";
    byId("histogram-caption").textContent = caption;
  }
}

const layerTable = tables.find((table) => table.root.id === "layer-table");
const explorer = data.layers && new Explorer(data.layers, layerTable);
const chartElements = [...document.querySelectorAll(".chart")];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function showLayer(position) {
  explorer.select(position);
  byId("layers").scrollIntoView({ block: "start" });
}

function drawCharts() {
  data.charts.forEach((chart, at) => plot(chartElements[at], chart, chart.selects_layers && showLayer));
  explorer?.drawHistogram();
}

byId("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
  settings.theme = isDark ? "light" : "dark";
});
addEventListener("resize", drawCharts);
drawCharts();
document.body.dataset.ready = "true";
