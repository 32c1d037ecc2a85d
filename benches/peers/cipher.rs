//! AES-256-XTS on one core, against `openssl speed`. Both work on one buffer that is in the cache.

use std::fmt::Write;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use vblk_crypt::xts::Xts;
use vblk_testkit::{noise, tool};

use crate::Args;

/// In gigabytes a second, for requests of 4 KiB.
fn ours(xts: &Xts, sector: usize, decrypt: bool) -> f64 {
    let mut memory = noise(1, 3 * 4096);
    let aligned = memory.as_ptr().align_offset(4096);
    let (from, to) = memory[aligned..][..8192].split_at_mut(4096);
    let (start, mut count) = (Instant::now(), 0u32);
    while count % 256 != 0 || start.elapsed().as_secs_f64() < 0.5 {
        let run = if decrypt { Xts::decrypt } else { Xts::encrypt };
        run(xts, count.into(), sector, black_box(from), black_box(to));
        count += 1;
    }
    f64::from(count) * 4096.0 / start.elapsed().as_secs_f64() / 1e9
}

/// It sets no tweak between sectors, which is in its favour.
fn theirs(sector: usize, decrypt: bool) -> f64 {
    let line = format!("openssl speed -mr -elapsed -seconds 1 -bytes {sector} -evp aes-256-xts");
    let output = tool(Path::new("/"), &line).args(if decrypt { "-decrypt" } else { "" }).ok();
    let result = output.lines().find(|line| line.starts_with("+F:")).unwrap();
    result.rsplit(':').next().unwrap().parse::<f64>().unwrap() / 1e9
}

pub fn run(args: &Args) -> String {
    let xts = Xts::new(&noise(2, 64)).unwrap();
    let version = tool(Path::new("/"), "openssl version").ok();
    let version = version.split(' ').take(2).collect::<Vec<_>>().join(" ");
    let mut table =
        format!("| Sectors | vblk (`{}`) | {version} | Ratio |\n|---|--:|--:|--:|\n", xts.engine());
    for (sector, decrypt) in [(4096, false), (4096, true), (512, false), (512, true)] {
        let pair = || [ours(&xts, sector, decrypt), theirs(sector, decrypt)];
        let ([ours, theirs], ratio) = crate::pairs(args.rounds, pair);
        let way = if decrypt { "decrypt" } else { "encrypt" };
        writeln!(
            table,
            "| {sector} bytes, {way} | {} | {} | {} |",
            ours.ratios(),
            theirs.ratios(),
            ratio.ratios()
        )
        .unwrap();
    }
    table
}
