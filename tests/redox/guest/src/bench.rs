//! Our nvmed against Redox's own, on two emulated drives that are alike. The sides take turns.

use std::fs::File;
use std::os::unix::fs::FileExt;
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

pub fn run() {
    let ours = format!("{A}/3");
    let [stock, disk] = [&format!("{STOCK}/1"), &ours].map(|path| File::open(path).unwrap());
    let mut client = Client::open(ours.as_ref()).unwrap();
    println!(
        "| Random reads a second: median (range) | Redox's nvmed | Ours, plain | Ours, by ring | Ratios |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (len, depth) in [(4096, 1), (4096, 32), (1 << 20, 1), (1 << 20, 32)] {
        let mut sides = [[0.0; ROUNDS]; 3];
        for round in 0..ROUNDS {
            let rates = [
                plain(&stock, len, depth),
                plain(&disk, len, depth),
                by_ring(&mut client, len, depth),
            ];
            sides.iter_mut().zip(rates).for_each(|(side, rate)| side[round] = rate);
        }
        sides.iter_mut().for_each(|side| side.sort_by(f64::total_cmp));
        let cells = sides
            .map(|[low, _, median, _, high]| format!("{median:.0} ({low:.0}–{high:.0})"))
            .join(" | ");
        let [plain, ring] = [1, 2].map(|side| sides[side][2] / sides[0][2]);
        println!("| {} KiB, depth {depth} | {cells} | {plain:.2}, {ring:.2} |", len >> 10);
    }
}
