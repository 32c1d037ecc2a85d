//! The matrix as an SVG heat map of vblk's ratios to qemu-storage-daemon.

use std::fmt::Write;

use crate::matrix::Row;

const LEFT: usize = 200;
const TOP: usize = 44;
const WIDTH: usize = 40;
const HEIGHT: usize = 18;
const GAP: usize = 10;

fn place<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|it| *it == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// Wins are blue and losses orange, and both are deepest from a factor of eight on.
pub fn draw(rows: &[Row]) -> String {
    let (mut loads, mut groups, mut stacks) = (Vec::new(), Vec::new(), Vec::new());
    let mut places = Vec::new();
    for Row { medium, layers, cell, sides } in rows {
        let group = place(&mut groups, *medium);
        let (stack, load) = (place(&mut stacks, *layers), place(&mut loads, *cell));
        places.push((group, stack, load, sides[1].ratio.median().unwrap()));
    }
    let left = |group, stack| LEFT + group * (stacks.len() * WIDTH + GAP) + stack * WIDTH;
    let (width, height) = (left(groups.len(), 0), TOP + loads.len() * HEIGHT + GAP);
    let mut boxes = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' \
         font-size='11' text-anchor='middle'>\n<rect width='{width}' height='{height}' fill='white'/>\n"
    );
    let mut labels = String::new();
    let mut label = |x: usize, y: usize, text: &str, style: &str| {
        writeln!(labels, "<text x='{x}' y='{y}'{style}>{text}</text>").unwrap();
    };
    for (index, load) in loads.iter().enumerate() {
        label(LEFT - GAP, TOP + index * HEIGHT + 13, &load.to_string(), " text-anchor='end'");
    }
    for (group, medium) in groups.iter().enumerate() {
        label(left(group, 0) + stacks.len() * WIDTH / 2, 18, medium.name(), " font-weight='bold'");
        for (stack, layers) in stacks.iter().enumerate() {
            label(
                left(group, stack) + WIDTH / 2,
                TOP - 6,
                layers.name().split(' ').next().unwrap(),
                "",
            );
        }
    }
    for (group, stack, load, ratio) in places {
        let (x, y) = (left(group, stack), TOP + load * HEIGHT);
        let (hue, light) =
            (if ratio < 1.0 { 25 } else { 210 }, 97.0 - 13.0 * ratio.log2().abs().min(3.0));
        writeln!(boxes, "<rect x='{x}' y='{y}' width='{WIDTH}' height='{HEIGHT}' fill='hsl({hue},85%,{light:.0}%)'/>").unwrap();
        label(x + WIDTH / 2, y + 13, &format!("{ratio:.0$}", if ratio < 1.0 { 2 } else { 1 }), "");
    }
    boxes + &labels + "</svg>\n"
}
