//! Makes a mirror. Generation 0 goes to every leg before any gets generation 1, so a mirror
//! that was ever used is never taken for one that was left half made.

use anyhow::{Context as _, bail, ensure};
use vblk_function::control::{Child, Making};
use vblk_function::store::{self, BLOCK_BYTES};
use vblk_function::{Context, Op, Start, Status};

use crate::assemble::Content;
use crate::format::{DATA_OFFSET, Layout};
use crate::members::{Member, Members};
use crate::{Mirror, Settings};

pub async fn make(
    cx: Context,
    start: &Start,
    settings: &Settings,
    contents: &[Content],
) -> anyhow::Result<Mirror> {
    let mut legs = Vec::new();
    for (child, content) in start.children.iter().zip(contents) {
        match content {
            Content::Foreign(why) => bail!(
                "{} is no leg of a mirror: {why}; `vblk format {}` would destroy that",
                child.name,
                start.name
            ),
            Content::Unusable(why) => bail!("leg {} cannot be used: {why}", child.name),
            _ => {}
        }
        legs.extend(child.geometry.clone());
    }
    ensure!(start.making != Making::Never, "no mirror was found: its legs are blank");
    let size = legs.iter().map(|leg| leg.size - DATA_OFFSET).min().context("it has no leg")?;
    let layout = Layout::new(size - size % BLOCK_BYTES, settings.region_size);
    let member = |(child, given): (u8, &Child)| Member {
        uuid: store::new_uuid(&cx),
        name: given.name.clone(),
        child: Ok(child),
        in_sync: true,
        promoted: false,
        known: 0,
        tried: 0,
        copy: 0,
        repairs: 0,
    };
    let list = (0..).zip(&start.children).map(member).collect();
    let members =
        Members { list, source: 0, generation: 0, changes: 0, recorded: 0, announced: false };
    let mut mirror =
        Mirror::new(cx.clone(), start, settings, store::new_uuid(&cx), layout, members);
    mirror.geometry.fresh = true;
    let write = async {
        for (child, leg) in (0..).zip(legs) {
            store::write_marker(&cx, child, leg).await?;
            if cx.request(Op::IsZero, child, DATA_OFFSET, layout.size).await.is_err() {
                mirror.mark_unsynced(layout.all());
            }
        }
        mirror.write_bitmap().await?;
        mirror.write_headers().await?;
        // A leg that failed so far has none of this, and would not be known again.
        mirror.members.borrow().is_whole().then_some(()).ok_or(Status::Io)?;
        mirror.members.borrow_mut().changes += 1;
        mirror.record().await
    };
    write.await.context("writing its metadata failed")?;
    Ok(mirror)
}
