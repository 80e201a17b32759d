// Two changes to jupyter-scatter's view. plot.py adds them to the end of its module.

// As it comes, it drops new points that arrive while it draws. This has it wait, and draw the latest.
JupyterScatterView.prototype.pointsHandler = async function (points) {
  while (this.scatterplot.get("isDrawing")) await new Promise(requestAnimationFrame);
  if (points !== this.points) return;
  await this.scatterplot.draw(points);
  this.scatterplot.select(this.selection ?? [], { preventEvent: true });
};

// It takes a lasso that ends where it began for a click, which then selects one point.
const renderAsItComes = JupyterScatterView.prototype.render;
JupyterScatterView.prototype.render = function () {
  let pressed, hasDragged;
  const before = (type, listener) => this.el.addEventListener(type, listener, { capture: true });
  before("mousedown", (event) => {
    pressed = event;
    hasDragged = false;
  });
  before("mousemove", (event) => {
    if (pressed && event.buttons) hasDragged ||= Math.hypot(event.x - pressed.x, event.y - pressed.y) > 5;
  });
  before("click", (event) => {
    if (hasDragged && event.target === this.canvas) event.stopPropagation();
  });
  return renderAsItComes.call(this);
};
