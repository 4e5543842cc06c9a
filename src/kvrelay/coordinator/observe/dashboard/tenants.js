// What each tenant has had. A cluster without tenants shows none of this.

import { find, html, show, table } from "./dom.js";
import { NONE, duration, number, whole } from "./format.js";

const HEADINGS = ["priority", "weight", "open", "queued", "answered", "refused", "tokens", "mean wait"];

export function drawTenants(tenants) {
  const rows = Object.entries(tenants).map(([name, tenant]) => [
    html("bdi", {}, name),
    whole(tenant.priority),
    number(tenant.weight),
    [tenant.open, tenant.max_concurrent_requests ?? []].flat().map(whole).join(" of "),
    whole(tenant.queued),
    whole(tenant.outcomes.ok ?? 0),
    whole(tenant.outcomes.overloaded ?? 0),
    `${whole(tenant.prompt_tokens)} + ${whole(tenant.completion_tokens)}`,
    tenant.started ? duration((1000 * tenant.queue_seconds) / tenant.started) : NONE,
  ]);
  const columns = { tenant: "", ...Object.fromEntries(HEADINGS.map((name) => [name, "right"])) };
  find("#tenants").parentNode.hidden = !rows.length;
  show("#tenants", table(columns, rows));
}
