//! The .deb and its unit, under systemd.

use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{as_nobody, dist, java, stackweave};

use crate::{Setting, shell};

#[test]
fn the_unit_records_a_service_through_a_restart() {
    let _stock = Setting::of_kernel("perf_event_paranoid", "3");
    let command = as_nobody(java(21, "Known split 6000")).join(" ");
    std::fs::write("/etc/systemd/system/shop.service", format!("[Service]\nExecStart=/usr/bin/{command}\n")).unwrap();
    shell(&format!("dpkg -i {}.deb; systemctl daemon-reload; systemctl start shop stackweave@shop", dist().display()));
    let has_profile_of_service = || {
        let pid = shell("systemctl show --property MainPID --value shop");
        assert_eq!(shell("systemctl show --property NRestarts --value stackweave@shop"), "0\n");
        let scratch = Scratch::default();
        let windows = std::fs::read_dir("/var/lib/stackweave/shop").ok()?.flatten().map(|file| file.path());
        for window in windows.filter(|path| path.extension().is_some_and(|end| end == "gz")) {
            let stacks = Stacks(scratch.run(&stackweave(&format!("convert --threads {}", window.display()))).stdout());
            let tids = shell(&format!("ls /proc/{}/task", pid.trim())).split_whitespace().collect::<Vec<_>>().join("|");
            let own = stacks.only(&format!(r"^java;\[main tid=({tids})\]"));
            if own.weight("") > 1000.0 {
                own.assert_share(r"Known\.main_\[j\];.*Known\.sixty", 45.0..=65.0);
                stacks.assert_share("^(java|setpriv|env|systemd|\\(setpriv\\));", 100.0..);
                return Some(());
            }
        }
        None
    };
    wait_for("a profile", has_profile_of_service);
    shell("systemctl restart shop");
    wait_for("a profile of the new process", has_profile_of_service);
    shell("systemctl stop stackweave@shop shop; dpkg --purge stackweave");
}
