//! Black-box tests: the real executable, judged from outside by its clients and by other people's
//! tools. They share one binary, which links once, with a module per topic.
//!
//! Tests that need a tool are ignored by plain `cargo test`; `scripts/test` runs them all.

mod clients;
mod cryptsetup;
mod guest;
mod orders;

use vblk_testkit::Stack;

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");

/// A 128 MiB volume on crypt, snap, mirror and two files, with both front ends.
const FULL_STACK: &str = r#"
[file.a]
path = "a.img"
size = "512M"

[file.b]
path = "b.img"
size = "512M"

[mirror.safe]
on = ["a", "b"]

[snap.pool]
on = "safe"
volumes = { web = "128M" }

[crypt.secret]
on = "pool/web"
key_file = "web.key"
pbkdf = "pbkdf2"
allow_discards = true

[disk.web]
on = "secret"
vhost_user = "web.vhost"
nbd = "web.nbd"
"#;

/// A stack with this config, not yet started.
fn stack(config: &str) -> Stack {
    Stack::new(VBLK, config)
}

/// A running stack with this config.
#[track_caller]
fn up(config: &str) -> Stack {
    let mut stack = stack(config);
    stack.up();
    stack
}
