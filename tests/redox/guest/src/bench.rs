//! Our nvmed against Redox's own, on two emulated drives that are alike. The sides take turns.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use vblk_vdisk::{Client, Op, POOL_BYTES, Request, Status};

use crate::system::*;

const ROUNDS: usize = 5;
const TIME: Duration = Duration::from_secs(1);

/// Reads a second, from `depth` threads.
fn plain(disk: &File, len: usize, depth: usize) -> f64 {
    let (places, start) = (disk.metadata().unwrap().len() / len as u64, Instant::now());
    let read = || {
        let mut memory = vec![1; len + 4096];
        let aligned = memory.as_ptr().align_offset(4096);
        let mut once = || {
            disk.read_exact_at(&mut memory[aligned..][..len], fastrand::u64(..places) * len as u64)
                .unwrap()
        };
        (0u32..).take_while(|_| start.elapsed() < TIME).map(|_| (once(), 1).1).sum::<u32>()
    };
    let count: u32 = thread::scope(|scope| {
        let threads: Vec<_> = (0..depth).map(|_| scope.spawn(read)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    f64::from(count) / start.elapsed().as_secs_f64()
}

fn by_ring(client: &mut Client, len: usize, depth: usize) -> f64 {
    let (places, start) = (client.geometry().size / len as u64, Instant::now());
    let (mut free, mut count): (Vec<u32>, _) = ((0..depth.try_into().unwrap()).collect(), 0u32);
    loop {
        for tag in free.drain(..).filter(|_| start.elapsed() < TIME) {
            let (offset, buffer) =
                (fastrand::u64(..places) * len as u64, tag as usize * len % POOL_BYTES);
            client.submit(Request { tag, op: Op::Read, offset, len: len as u64, buffer }).unwrap();
            count += 1;
        }
        let answered = client.wait(|tag, status| {
            assert_eq!(status, Status::Ok);
            free.push(tag);
        });
        if answered.unwrap() == 0 {
            return f64::from(count) / start.elapsed().as_secs_f64();
        }
    }
}

/// Sorts the rounds, and returns their median with a table's cell for them.
fn summary(mut rounds: [f64; ROUNDS]) -> (f64, String) {
    rounds.sort_by(f64::total_cmp);
    let [low, _, median, _, high] = rounds;
    (median, format!("{median:.0} ({low:.0}–{high:.0})"))
}

/// Prints a row with each side's rate, and the others' ratios to the first. The sides take turns.
fn compare(title: &str, mut measure: impl FnMut(usize) -> f64) {
    let mut sides = [[0.0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        (0..).zip(&mut sides).for_each(|(side, rates)| rates[round] = measure(side));
    }
    let [(stock, first), (one, second), (two, third)] = sides.map(summary);
    println!("| {title} | {first} | {second} | {third} | {:.2}, {:.2} |", one / stock, two / stock);
}

/// Files a second that are made, written, read and deleted.
fn small_files(folder: &str) -> f64 {
    const FILES: u32 = 40;
    let (start, paths) = (Instant::now(), || (0..FILES).map(|it| format!("{folder}/{it}")));
    paths().for_each(|path| fs::write(path, [7; 5000]).unwrap());
    paths().for_each(|path| assert_eq!(fs::read(path).unwrap(), [7; 5000]));
    paths().for_each(|path| fs::remove_file(path).unwrap());
    f64::from(FILES) / start.elapsed().as_secs_f64()
}

/// Redox's own driver never flushes, so it is as durable as ours is without write-through.
fn file_systems() {
    let disks = [format!("{STOCK}/1"), format!("{A}/3+async"), format!("{A}/4")];
    for (side, disk) in disks.iter().enumerate() {
        super::system::run(&format!("redoxfs-mkfs {disk}"));
        assert!(
            Command::new("redoxfs")
                .args([disk, &format!("side{side}")])
                .status()
                .unwrap()
                .success()
        );
    }
    println!(
        "\n| RedoxFS | Redox's nvmed | Ours, +async | Ours, write-through | Ratios |\n|---|--:|--:|--:|--:|"
    );
    compare("Small files a second", |side| small_files(&format!("/scheme/side{side}")));
}

pub fn run() {
    reads();
    file_systems();
}

fn reads() {
    let ours = format!("{A}/3");
    let [stock, disk] = [&format!("{STOCK}/1"), &ours].map(|path| File::open(path).unwrap());
    let mut client = Client::open(ours.as_ref()).unwrap();
    println!(
        "| Random reads a second: median (range) | Redox's nvmed | Ours, plain | Ours, by ring | Ratios |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (len, depth) in [(4096, 1), (4096, 32), (1 << 20, 1), (1 << 20, 32)] {
        compare(&format!("{} KiB, depth {depth}", len >> 10), |side| match side {
            0 => plain(&stock, len, depth),
            1 => plain(&disk, len, depth),
            _ => by_ring(&mut client, len, depth),
        });
    }
}
