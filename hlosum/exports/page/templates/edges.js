// The dataflow between rows. A collective reads its operand on every device.
const firstEdge = new Uint32Array(HELD + 1);
for (let i = 0; i < HELD; i++) firstEdge[i + 1] = firstEdge[i] + rows.operands[i];

// For each row, a linked list of the edges that read it, in the order of their users.
function linkUses() {
  const { back } = edges, first = new Int32Array(HELD).fill(NONE);
  const next = new Int32Array(back.length), user = new Uint32Array(back.length);
  for (let i = HELD - 1; i >= 0; i--) {
    for (let edge = firstEdge[i]; edge < firstEdge[i + 1]; edge++) {
      user[edge] = i;
      next[edge] = first[i - back[edge]];
      first[i - back[edge]] = edge;
    }
  }
  return { first, next, user };
}
const uses = linkUses();

function operandsOf(i) {
  const found = [];
  for (let edge = firstEdge[i]; edge < firstEdge[i + 1]; edge++) {
    found.push(...(edges.crosses[edge] ? replicasOf(i - edges.back[edge]) : [i - edges.back[edge]]));
  }
  return [...new Set(found)];
}

function usersOf(i) {
  const found = [];
  for (const replica of replicasOf(i)) {
    for (let edge = uses.first[replica]; edge !== NONE; edge = uses.next[edge]) {
      if (replica === i || edges.crosses[edge]) found.push(uses.user[edge]);
    }
  }
  return found;
}
