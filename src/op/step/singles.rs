//! Executables for captured work whose chunk has no graph. The work can't be run again directly, and an update costs
//! far less than instantiating.

use std::collections::VecDeque;
use std::sync::Arc;

use super::CapturedWork;
use super::captured::Link;
use crate::base::Result;
use crate::driver::{Current, Holds, call};
use crate::op::{OwnedExec, instantiate};
use crate::sync::{StreamClock, SyncPoint};

const MOST_KEPT: usize = 32;
/// Beyond this many in one step, executables are destroyed without regard to `compute-sanitizer`.
const MOST_SPENT: usize = 1024;

#[derive(Default)]
pub(crate) struct SingleGraphs {
    /// The least recently used is first.
    kept: VecDeque<Single>,
    /// These are retired once the stream's lock is released.
    spent: VecDeque<Single>,
}

struct Single {
    chain: Option<Vec<Link>>,
    exec: OwnedExec,
    last_launch: SyncPoint,
}

impl SingleGraphs {
    /// # Safety
    /// `work` is next in the stream's backlog, and `cu` has the stream's context in the relaxed capture mode.
    pub(super) unsafe fn launch(
        &mut self,
        cu: &Current,
        stream: &Arc<StreamClock>,
        work: &CapturedWork,
    ) -> Result<()> {
        let fits = |single: &Single| single.chain == work.chain && single.last_launch.is_on(stream);
        // SAFETY: both handles are live, and the pointer is to a live struct.
        let update = |single: &Single| unsafe {
            call!(cu, cuGraphExecUpdate_v2(single.exec.raw(), work.raw(), &mut Default::default()))
        };
        let mut found = self.kept.iter().position(fits).and_then(|index| self.kept.remove(index));
        self.spent.extend(found.take_if(|single| update(single).is_err()));
        let exec = match found {
            Some(single) => single.exec,
            // SAFETY: the work owns the graph. Its nodes have priorities, the stream's if none of their own.
            None => unsafe { instantiate(cu, &stream.context, work.raw(), true) }?,
        };
        // SAFETY: both handles are live, and the user vouches for the work.
        let launched = unsafe { call!(cu, cuGraphLaunch(exec.raw(), stream.raw())) };
        let single = Single { chain: work.chain.clone(), exec, last_launch: stream.sync_point() };
        if work.can_join() { &mut self.kept } else { &mut self.spent }.push_back(single);
        self.spent.extend(self.kept.drain(..self.kept.len().saturating_sub(MOST_KEPT)));
        self.spent.drain(..self.spent.len().saturating_sub(MOST_SPENT));
        launched
    }

    pub fn retire_spent(&mut self) {
        for Single { exec, last_launch, .. } in self.spent.drain(..) {
            exec.context().clone().drop_after(
                vec![last_launch],
                Arc::new(exec),
                Holds::PerhapsMemory,
            );
        }
    }
}

impl Drop for SingleGraphs {
    fn drop(&mut self) {
        self.spent.append(&mut self.kept);
        self.retire_spent();
    }
}
