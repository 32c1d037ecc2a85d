//! `vblk-image IMAGE` makes the vblk in a Redox image the driver of its NVMe drives.

use std::path::PathBuf;

use anyhow::Context as _;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [image] = &arguments[..] else { anyhow::bail!("usage: vblk-image IMAGE") };
    vblk_image::add_driver(image)
        .with_context(|| format!("vblk cannot be added to {}", image.display()))
}
