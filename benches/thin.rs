//! 4 KiB random writes that each take a new cluster of a thin pool, against overwrites in the
//! same pool. The pool is in `$TMPDIR`.

use vblk_testkit::bench::{Cell, Rounds, prefill};
use vblk_testkit::{MIB, Stack};

/// So large a volume that a random write almost never meets an earlier one.
const CONFIG: &str = r#"
file.a = { path = "a.img", size = "256G" }
snap.pool = { on = "a", volumes = { old = "256M", new = "1T" } }
disk.old = { on = "pool/old", vhost_user = "old.vhost" }
disk.new = { on = "pool/new", vhost_user = "new.vhost" }
"#;

fn main() {
    let mut stack = Stack::new(env!("CARGO_BIN_EXE_vblk"), CONFIG);
    stack.up();
    let mut clients = ["old.vhost", "new.vhost"].map(|socket| stack.vhost(socket));
    prefill(&mut clients[0], 256 * MIB);
    println!("| Depth | Overwrites | First writes | Times slower |\n|--:|--:|--:|--:|");
    for depth in [1, 32] {
        let mut rounds = [Rounds::default(), Rounds::default()];
        for _ in 0..7 {
            for (client, rounds) in clients.iter_mut().zip(&mut rounds) {
                rounds.add(Cell { write: true, depth }.measure(client, 0.5));
            }
        }
        let [old, new] = &rounds;
        let ratio = old.median().unwrap() / new.median().unwrap();
        println!("| {depth} | {} | {} | {ratio:.1} |", old.summary(), new.summary());
    }
}
