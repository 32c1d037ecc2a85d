//! Makes a mirror. Generation 0 goes to every leg before any gets generation 1, so a mirror
//! that was ever used is never taken for one that was left half made.

use anyhow::{Context as _, bail, ensure};
use vblk_function::control::{Child, Making};
use vblk_function::store;
use vblk_function::{Context, Op, Start, Status};

use crate::examine::Content;
use crate::format::{DATA_OFFSET, Layout, Tenure};
use crate::members::{Member, Members};
use crate::{Briefing, Mirror};

pub async fn make(
    cx: Context,
    start: &Start,
    briefing: &Briefing,
    contents: &[Content],
) -> anyhow::Result<Mirror> {
    if let Some(known) = &cx.remembered().identity {
        let found = start.children.iter().zip(contents).map(|(child, content)| match content {
            Content::Foreign(why) | Content::Unusable(why) => format!("{}: {why}", child.name),
            _ => format!("{} is blank", child.name),
        });
        bail!(
            "it held {known}, and finds no leg of it ({}); bring one back, or `vblk format {}` makes it anew",
            found.collect::<Vec<_>>().join("; "),
            start.name
        );
    }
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
    let room = legs.iter().map(|leg| leg.size - DATA_OFFSET).min().context("it has no leg")?;
    let size = briefing.paging().size_within(room);
    ensure!(size > 0, "a leg is too small: its metadata takes 1 MiB and 4 KiB");
    let layout = Layout::new(size, briefing.settings.region_size);
    let member = |(child, given): (u8, &Child)| Member {
        uuid: store::new_uuid(&cx),
        in_sync: true,
        ..Member::new(given.name.clone(), child)
    };
    let list = (0..).zip(&start.children).map(member).collect();
    let tenure = Tenure { owner: briefing.host.id, ..Tenure::default() };
    let members = Members { list, tenure, ..Members::default() };
    let mut mirror =
        Mirror::new(cx.clone(), start, briefing, store::new_uuid(&cx), layout, members)?;
    mirror.geometry.fresh = true;
    mirror.sums_at.set(Some(DATA_OFFSET + size));
    let write = async {
        let (mut is_zeros, with_sums) = (true, size + mirror.paging.bytes_for(size));
        for (child, leg) in (0..).zip(legs) {
            store::write_marker(&cx, child, leg).await?;
            is_zeros &= cx.request(Op::IsZero, child, DATA_OFFSET, with_sums).await.is_ok();
        }
        mirror.covered_in_headers.set(if is_zeros { size } else { 0 });
        mirror.adopt_table(false);
        if !is_zeros {
            mirror.mark_unsynced(layout.all());
        }
        mirror.write_bitmap().await?;
        mirror.write_headers().await?;
        // A leg that failed so far has none of this, and would not be known again.
        mirror.members.borrow().is_whole().then_some(()).ok_or(Status::Io)?;
        mirror.members.borrow_mut().changes += 1;
        mirror.record().await
    };
    write.await.context("writing its metadata failed")?;
    store::recognise(&cx, start, store::identity("mirror", mirror.uuid))?;
    Ok(mirror)
}
