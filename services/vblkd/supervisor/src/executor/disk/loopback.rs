//! Who may use a disk over loopback, where an address says nothing about the client.

use std::io::{self, ErrorKind};

use vblk_os::socket::LocalPeer;

pub struct Policy {
    pub own_user_only: bool,
    /// The processes of our Ceph drivers, if the config has any. They run as our user and can
    /// connect anywhere, but lie below crypt.
    pub ceph_drivers: Option<Vec<u32>>,
}

impl Policy {
    /// Returns the client's process, if that is known, or why it is refused.
    pub fn judge(&self, peer: io::Result<LocalPeer>) -> Result<Option<u32>, String> {
        let peer = match peer {
            Ok(peer) => peer,
            Err(error) if error.kind() == ErrorKind::Unsupported || !self.own_user_only => {
                return Ok(None);
            }
            Err(error) => return Err(format!("its user is not known: {error}")),
        };
        if self.own_user_only && !peer.is_own_user && peer.user != 0 {
            return Err(format!(
                "user {} is neither the stack's own nor root; the disk's `allow` admits others",
                peer.user
            ));
        }
        // A driver could keep its socket out of sight, but cannot leave our control group.
        let is_unaccounted =
            peer.holders.is_empty() && peer.is_own_user && !peer.is_in_other_cgroup;
        match &self.ceph_drivers {
            Some(drivers) if drivers.iter().any(|it| peer.holders.contains(it)) => {
                Err("it is the stack's own Ceph driver".into())
            }
            Some(_) if is_unaccounted && self.own_user_only => Err(
                "it cannot be told from the stack's own Ceph driver; connect from another control group"
                    .into(),
            ),
            _ => Ok(peer.program),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(
        user: u32,
        own_user: u32,
        holders: &[u32],
        is_in_other_cgroup: bool,
    ) -> io::Result<LocalPeer> {
        let (holders, program) = (holders.to_vec(), holders.first().copied());
        Ok(LocalPeer { user, is_own_user: user == own_user, is_in_other_cgroup, holders, program })
    }

    #[test]
    fn only_our_user_and_root_are_admitted_unless_the_disk_has_allow() {
        for own_user_only in [true, false] {
            let policy = Policy { own_user_only, ceph_drivers: None };
            assert_eq!(policy.judge(peer(1000, 1000, &[7], false)), Ok(Some(7)));
            assert_eq!(policy.judge(peer(0, 1000, &[], false)), Ok(None));
            assert_eq!(policy.judge(peer(1001, 1000, &[], true)).is_err(), own_user_only);
            assert_eq!(policy.judge(Err(ErrorKind::NotFound.into())).is_err(), own_user_only);
        }
    }

    #[test]
    fn a_ceph_driver_is_refused_seen_or_unseen_and_the_kernel_is_not() {
        let policy = Policy { own_user_only: true, ceph_drivers: Some(vec![9]) };
        for own_user in [0, 1000] {
            assert!(policy.judge(peer(own_user, own_user, &[9], false)).is_err());
            assert!(policy.judge(peer(own_user, own_user, &[], false)).is_err());
            assert_eq!(policy.judge(peer(own_user, own_user, &[7], false)), Ok(Some(7)));
            assert_eq!(policy.judge(peer(0, own_user, &[], true)), Ok(None));
        }
        assert_eq!(policy.judge(peer(0, 1000, &[], false)), Ok(None));
    }
}
