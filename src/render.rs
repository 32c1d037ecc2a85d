//! Results as text: tables, trees and figures for people, and JSON for programs.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, Write};

use serde_json::Value;

pub fn pretty(value: &Value) -> String {
    format!("{value:#}\n")
}

pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

/// Lines up columns.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}

/// The node in a name such as `pool/web`.
pub fn node_of(edge: &str) -> &str {
    edge.split('/').next().unwrap_or(edge)
}

/// A node to draw: its name, what it sits on, and its further columns.
pub struct Drawn<'a> {
    pub name: &'a str,
    pub on: Vec<String>,
    pub cells: Vec<String>,
}

/// Draws each node under those that sit on it. One that has several is expanded only once.
pub fn tree(heading: Vec<String>, nodes: &[Drawn]) -> String {
    let below: HashSet<_> = nodes.iter().flat_map(|node| &node.on).map(|it| node_of(it)).collect();
    let indices: HashMap<_, _> = nodes.iter().map(|node| node.name).zip(0..).collect();
    let index_of = |edge: &str| indices.get(node_of(edge)).copied();
    let tops = (0..nodes.len()).filter(|index| !below.contains(nodes[*index].name)).rev();
    let mut todo: Vec<_> = tops.map(|top| (top, nodes[top].name, String::new(), "")).collect();
    let (mut rows, mut drawn) = (vec![heading], vec![false; nodes.len()]);
    while let Some((index, label, indent, branch)) = todo.pop() {
        rows.push(
            [format!("{indent}{branch}{label}")]
                .into_iter()
                .chain(nodes[index].cells.clone())
                .collect(),
        );
        if !std::mem::replace(&mut drawn[index], true) {
            let indent = indent
                + if branch == "├─ " { "│  " } else { &"   "[..branch.chars().count()] };
            for (position, edge) in nodes[index].on.iter().rev().enumerate() {
                let branch = if position == 0 { "└─ " } else { "├─ " };
                todo.extend(
                    index_of(edge).map(|child| (child, edge.as_str(), indent.clone(), branch)),
                );
            }
        }
    }
    table(&rows)
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Three digits, and the first of `units`, each `step` times the last, that they are enough for.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals =
        if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn time(nanoseconds: u64) -> String {
    scaled(nanoseconds as f64, 1000.0, &[" ns", " µs", " ms", " s"])
}

pub fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M"])
}

pub fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &["", " KiB", " MiB", " GiB"])
}

pub fn bar(percent: u64) -> String {
    (0..20).map(|cell| if cell < percent / 5 { '█' } else { '░' }).collect()
}

/// The columns and rows of a terminal.
pub fn screen(terminal: impl std::os::fd::AsFd) -> (usize, usize) {
    let size =
        rustix::termios::tcgetwinsize(terminal).ok().filter(|it| it.ws_col.min(it.ws_row) > 0);
    size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

/// A line that would wrap could not be drawn over.
pub fn cut(line: &str, columns: usize) -> String {
    line.chars().take(columns.saturating_sub(1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits() {
        let times = [0, 999, 1000, 9996, 999_499, 999_500, 12_345_678_901_234].map(time);
        assert_eq!(times, ["0 ns", "999 ns", "1.00 µs", "10.0 µs", "999 µs", "1.00 ms", "12346 s"]);
        assert_eq!([count(61_234.0), bytes(3_145_728.0)], ["61.2k", "3.00 MiB"]);
    }
}
