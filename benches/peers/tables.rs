//! The matrix as tables: a few in Markdown, and all of it as CSV.

use std::fmt::Write;

use vblk_testkit::bench::{Cell, Rounds};

use crate::matrix::{Row, USUAL, goal};

fn median(rounds: &Rounds) -> String {
    rounds.median().map_or(String::new(), |it| format!("{it:.1}"))
}

pub fn progress(Row { medium, layers, cell, sides }: &Row) -> String {
    let mut line = format!("{}, {}, {cell}:", medium.name(), layers.name());
    for side in sides {
        let figure =
            if cell.rate.is_some() { side.median.ratios() + " µs" } else { side.iops.summary() };
        write!(line, "  {} {figure}, {} µs {}", side.name, median(&side.cpu), side.tuning).unwrap();
        if side.name != "vblk" {
            write!(line, " [{:.2}]", side.ratio.median().unwrap()).unwrap();
        }
    }
    line
}

/// vblk's ratios to qemu-storage-daemon, a line for each stack. One that misses its goal is bold.
pub fn goals(rows: &[Row]) -> String {
    let mut table = "| Stack | 4 KiB, depth 1 | 4 KiB, depth 32 | Durable writes, depth 1/32 | 128 KiB, depth 8 |\n\
        |---|--:|--:|--:|--:|\n"
        .to_owned();
    for stack in rows.chunk_by(|one, next| (one.medium, one.layers) == (next.medium, next.layers)) {
        let ratio = |load: &&str| {
            let row = stack.iter().find(|row| Cell::parse(load) == Ok(row.cell))?;
            let ratio = row.sides[1].ratio.median()?;
            let is_missed = Some(ratio) < goal(row.medium, row.layers, row.cell);
            Some(if is_missed { format!("**{ratio:.2}**") } else { format!("{ratio:.2}") })
        };
        let ratios: Vec<_> = USUAL.iter().map(|it| ratio(it).unwrap_or("-".into())).collect();
        let pairs: Vec<_> = ratios.chunks(2).map(|pair| pair.join("/")).collect();
        let Row { medium, layers, .. } = stack[0];
        writeln!(table, "| {}, {} | {} |", layers.name(), medium.name(), pairs.join(" | "))
            .unwrap();
    }
    table
}

/// A line for each side of each cell.
pub fn csv(rows: &[Row]) -> String {
    let mut csv = "medium,stack,load,side,tuning,iops,lowest,highest,\
        vblk's ratio,lowest ratio,highest ratio,CPU µs\n"
        .to_owned();
    for Row { medium, layers, cell, sides } in rows {
        for side in sides {
            let start =
                [medium.name(), layers.name(), &format!("\"{cell}\""), &side.name, side.tuning]
                    .join(",");
            let iops = side.iops.spread().unwrap().map(|it| format!("{it:.0}")).join(",");
            let ratio = side.ratio.spread().unwrap().map(|it| format!("{it:.2}")).join(",");
            let cpu = median(&side.cpu);
            writeln!(csv, "{start},{iops},{ratio},{cpu}").unwrap();
        }
    }
    csv
}
