// Updates the document in place from newly created elements. Nodes that remain are not replaced,
// so a refresh preserves the scroll positions, the selection, the focus and typed text.

const HANDLER_NAMES = ["onclick", "onchange", "onsubmit", "ondraw"];

/** Nodes with equal keys are matched in order. Give list items a `data-key`. */
const getNodeKey = (node) => `${node.nodeName} ${node.id} ${node.dataset?.key}`;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/** Make the children of `parent` equal to the nodes `children`. */
function patchChildren(parent, children) {
  const oldNodes = Map.groupBy(parent.childNodes, getNodeKey);
  const nodes = children.filter(isPresent).map((child) => {
    const oldNode = oldNodes.get(getNodeKey(child))?.shift();
    if (oldNode) patchNode(oldNode, child);
    return oldNode ?? child;
  });
  for (const node of [...oldNodes.values()].flat()) {
    if (node.nodeName === "LI" && isSelected(node)) continue; // It stays until it is deselected.
    node.querySelectorAll?.(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    node.remove();
  }
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

function patchNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data && !isSelected(node)) node.data = model.data;
    return;
  }
  for (const name of HANDLER_NAMES) node[name] = model[name];
  if (model.ondraw) return; // Plotly owns the attributes and the children of a plot.
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, [...model.childNodes]);
}
