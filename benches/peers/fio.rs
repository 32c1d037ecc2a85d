//! Runs one of the benchmark's loads with fio.

use std::path::Path;

use vblk_testkit::bench::{Cell, Mix, Order};
use vblk_testkit::tool;

/// The rate of all jobs together. `jobs` are fio's arguments for the engine and for each job.
pub fn rate(dir: &Path, Cell { len, mix, order, depth, .. }: Cell, jobs: &str) -> f64 {
    let op = if mix == Mix::Read { "read" } else { "write" };
    let order = if order == Order::Random { "rand" } else { "" };
    let line = format!(
        "fio --rw={order}{op} --bs={len} --iodepth={depth} --norandommap --randrepeat=0 --time_based
         --runtime=300ms --thread --group_reporting --output-format=json {jobs}"
    );
    let output = tool(dir, &line).ok();
    let report: serde_json::Value =
        serde_json::from_str(&output[output.find('{').unwrap()..]).unwrap();
    report["jobs"][0][op]["iops"].as_f64().unwrap()
}
