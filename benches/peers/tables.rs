//! The matrix as tables: a few in Markdown, and all of it as CSV.

use std::fmt::Write;

use vblk_testkit::bench::Rounds;

use crate::layers::Layers;
use crate::matrix::{BARE, Row, goal};

pub fn client(polls: bool) -> &'static str {
    if polls { "polls" } else { "sleeps" }
}

fn median(rounds: &Rounds) -> String {
    rounds.median().map_or(String::new(), |it| format!("{it:.1}"))
}

pub fn progress(Row { medium, layers, cell, sides }: &Row) -> String {
    let mut line = format!("{}, {}, {cell}, {}:", medium.name(), layers.name(), client(cell.polls));
    for side in sides {
        let figure =
            if cell.rate.is_some() { side.median.ratios() + " µs" } else { side.iops.summary() };
        write!(line, "  {} {figure} {}", side.name, side.tuning).unwrap();
        if side.name != "vblk" {
            write!(line, " [{:.2}]", side.ratio.median().unwrap()).unwrap();
        }
    }
    line
}

pub fn goals(rows: &[Row]) -> String {
    let mut table =
        "| Stack | Load | vblk | qemu-storage-daemon | Ratio | Goal | µs of CPU a request |\n\
        |---|---|--:|--:|--:|--:|--:|\n"
            .to_owned();
    for Row { medium, layers, cell, sides } in rows {
        let (Some(goal), [ours, theirs, ..]) = (goal(*medium, *layers, *cell), &sides[..]) else {
            continue;
        };
        let missed = if theirs.ratio.median() < Some(goal.into()) { ", **missed**" } else { "" };
        let [rate, their_rate] = [ours, theirs].map(|it| it.iops.summary());
        let [cpu, their_cpu] = [ours, theirs].map(|it| median(&it.cpu));
        let (name, ratio) = (layers.name(), theirs.ratio.ratios());
        writeln!(table, "| {name} | {cell} | {rate} | {their_rate} | {ratio} | {goal}{missed} | {cpu}, {their_cpu} |").unwrap();
    }
    table
}

pub fn limit(rows: &[Row]) -> String {
    let mut table = "| Load | Bare loop | Plain over that |\n|---|--:|--:|\n".to_owned();
    for row in rows.iter().filter(|it| goal(it.medium, it.layers, it.cell).is_some()) {
        if let Some(bare) = row.sides.iter().find(|it| it.name == BARE) {
            writeln!(table, "| {} | {} | {} |", row.cell, bare.iops.summary(), bare.ratio.ratios())
                .unwrap();
        }
    }
    table
}

pub fn latency(rows: &[Row]) -> String {
    let mut table = "| Medium | Stack | Load | Median | 99th percentile | CPU a request |\n\
        |---|---|---|--:|--:|--:|\n"
        .to_owned();
    for Row { medium, layers, cell, sides } in rows {
        if cell.rate.is_some()
            && !cell.polls
            && matches!(layers, Layers::Plain | Layers::All)
            && let [ours, theirs, ..] = &sides[..]
        {
            let pairs = [
                (&ours.median, &theirs.median),
                (&ours.p99, &theirs.p99),
                (&ours.cpu, &theirs.cpu),
            ];
            let pairs = pairs.map(|(ours, theirs)| format!("{}, {}", median(ours), median(theirs)));
            writeln!(
                table,
                "| {} | {} | {cell} | {} |",
                medium.name(),
                layers.name(),
                pairs.join(" | ")
            )
            .unwrap();
        }
    }
    table
}

/// A line for each side of each cell.
pub fn csv(rows: &[Row]) -> String {
    let mut csv = "medium,stack,load,client,side,tuning,iops,lowest,highest,\
        vblk's ratio,lowest ratio,highest ratio,median µs,99th percentile µs,CPU µs\n"
        .to_owned();
    for Row { medium, layers, cell, sides } in rows {
        for side in sides {
            let start = [
                medium.name(),
                layers.name(),
                &format!("\"{cell}\""),
                client(cell.polls),
                &side.name,
                side.tuning,
            ]
            .join(",");
            let iops = side.iops.spread().unwrap().map(|it| format!("{it:.0}")).join(",");
            let ratio = side.ratio.spread().unwrap().map(|it| format!("{it:.2}")).join(",");
            let times = [&side.median, &side.p99, &side.cpu].map(median).join(",");
            writeln!(csv, "{start},{iops},{ratio},{times}").unwrap();
        }
    }
    csv
}
