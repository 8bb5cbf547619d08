//! Programs on overlayfs, as in a container.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::Recording;
use stackweave_tests::tools::{words, workload};

use crate::{shell, start};

#[test]
fn a_file_has_its_names_in_a_lower_layer_and_once_it_is_copied_up() {
    for (options, change) in
        [("xino=on", "true"), ("xino=off", "chmod 755 merged/known"), ("xino=on", "chmod 755 merged/known")]
    {
        let scratch = Scratch::default();
        let dir = scratch.dir().display();
        shell(&format!(
            "cd {dir}; mkdir lower upper work merged; mount -t tmpfs none lower; cp {} lower/known
             mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,{options} none merged; {change}",
            workload("known-static")
        ));
        let known = |seconds| words(&format!("{dir}/merged/known {seconds}"));
        Recording::launch("", known(2)).stacks.assert_share("main;shop::sixty", 35.0..);
        Recording::of_work(&start(known(6000)), "", 1.5).stacks.assert_share("main;shop::sixty", 35.0..);
        shell(&format!("umount -l {dir}/merged {dir}/lower"));
    }
}
