// Showing the state that the address holds.
for (const each of document.querySelectorAll("#details, #records")) each.hidden = false;
for (const each of document.querySelectorAll(".legend .lacking")) each.parentElement.hidden = !ALL_EXECUTIONS.some(leftOut);
addEventListener("popstate", readAddress);
addEventListener("resize", render);
readAddress();
document.body.dataset.ready = "";
