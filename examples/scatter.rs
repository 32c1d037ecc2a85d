//! The function for `classifiers/translate.c`. It stores each cluster at another place, and tells
//! the classifier which. Its map is a fixed shuffle, where a real one would come from a table.
//!
//! Its argument is the number of clusters, a power of two.

use anyhow::{Result, ensure};
use vblk_function::{Call, Context, Function, Geometry, Legs, Offer, Op, Reply, Start, Status};

const CLUSTER: u64 = 64 << 10;
const VALID: u64 = 1;
const WRITABLE: u64 = 2;

struct Scatter {
    clusters: u64,
}

impl Function for Scatter {
    type Settings = [String; 1];

    async fn open(_: Context, start: Start, [clusters]: [String; 1]) -> Result<(Self, Offer)> {
        let ([below], clusters) = (start.geometries()?, clusters.parse::<u64>()?);
        ensure!(clusters.is_power_of_two(), "{clusters} is not a power of two");
        ensure!(clusters <= below.size / CLUSTER, "{clusters} clusters do not fit");
        let offer = Offer::of(Geometry { size: clusters * CLUSTER, ..below });
        Ok((Self { clusters }, Offer { boundary: CLUSTER, ..offer }))
    }

    async fn serve(&self, call: &Call) -> Reply {
        let offset = call.extent.offset;
        // Any odd factor permutes the numbers below a power of two.
        let place = (offset / CLUSTER).wrapping_mul(40_503) % self.clusters * CLUSTER;
        match (call.outcome, call.op) {
            (Some(outcome), _) => Reply::Done(outcome.status()),
            (_, Op::Flush) => Reply::Route(Legs::one(0, 0)),
            // The classifier's boundary keeps a discard from being a run of clusters.
            _ if call.extent.len > CLUSTER => Reply::Done(Status::Invalid),
            // It grants no lease, so each miss above comes here.
            _ => {
                call.feed_back([VALID | WRITABLE, place, 0, 0]);
                Reply::Route(Legs::one(0, place + offset % CLUSTER))
            }
        }
    }
}

fn main() {
    vblk_function::main::<Scatter>()
}
