// The canvas has one pixel per cell. The browser scales it to cover the image.
function drawAttention(canvas, { map, ...layout }) {
  const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const weights = decodeBase64(map);
  const cells = new Int16Array(decodeBase64(layout.cells).buffer);  // each cell's location index, or -1
  canvas.width = layout.columns;
  canvas.dataset.kind = layout.kind;
  canvas.height = cells.length / canvas.width;
  const overlay = new ImageData(canvas.width, canvas.height);
  cells.forEach((location, i) => {
    const intensity = (weights[location] ?? 0) / 255;
    const heatColor = [255, 220 * (1 - intensity), 0, 220 * Math.sqrt(intensity)];
    overlay.data.set(layout.kind === "heat" ? heatColor : [0, 0, 0, 178 * (1 - intensity)], 4 * i);
  });
  canvas.getContext("2d").putImageData(overlay, 0, 0);
}

// Show the attention map of a word under `root` while it is hovered or focused.
function watchWords(root) {
  for (const [name, visible] of Object.entries({ mouseover: true, focusin: true, mouseout: false, focusout: false })) {
    root.addEventListener(name, ({ target }) => {
      const canvas = target.dataset.map && target.closest("article").querySelector("canvas");
      if (!canvas) return;
      drawAttention(canvas, { ...canvas.dataset, ...target.dataset });  // a word may have its own cells
      canvas.hidden = !visible;
    });
  }
}
