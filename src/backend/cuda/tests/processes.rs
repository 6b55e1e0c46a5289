//! What depends on a process's environment, or ruins it. Each test runs this binary again.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use super::fused_cases::{Heads, PLAIN, attention};
use super::runtime::{REVERSE, user_kernel};
use super::{cuda, finished, run, step_cases};
use crate::array::DType;
use crate::backend::cuda::descriptions;
use crate::backend::{Backend, Data};

const ROLE: &str = "PERGRAD_TEST_ROLE";

/// Does nothing unless [`spawn`] started it.
#[test]
#[ignore = "run by the other tests of this module"]
fn child() {
    match env::var(ROLE).as_deref() {
        Ok("describe") => println!("{:?}", descriptions().map(|_| "found")),
        Ok("compile") => {
            let outputs = finished(run(&mut cuda(), &user_kernel(REVERSE, 4)));
            assert_eq!(outputs, [[3f32, 2.0, 1.0, 0.0].into()]);
        }
        Ok("repeat") => {
            let (mut cuda, case) = (cuda(), step_cases::attention(DType::F32, [3, 6, 2, 4]));
            let mut executable = cuda.load(Arc::new(case.plan())).unwrap();
            // Each of the scores is a sum of four squares.
            for (element, score) in [(1f32, 4f32), (2.0, 16.0), (3.0, 36.0)] {
                let input = vec![element; case.input_bytes()[0].on_host().len() / size_of::<f32>()];
                let outputs = finished(
                    cuda.run(&mut executable, &[Data::Host(bytemuck::cast_slice(&input))]),
                );
                assert_eq!(outputs[0].to_vec::<f32>(), [score; 3 * 2 * 6 * 6]);
            }
        }
        Ok("share") => super::assert_agree(step_cases::shared_operands()),
        Ok("attend") => {
            // Rows of 24 end within a tile, so that both whole and empty chunks are copied.
            let heads = Heads { lengths: [20, 40], widths: [24, 24], ..PLAIN };
            super::assert_agree(vec![attention(heads)]);
        }
        Ok("choose") => {
            tracing_subscriber::fmt().without_time().init();
            println!("chose {}", crate::Device::auto());
        }
        Ok("fault") => {
            let mut cuda = cuda();
            let trap = r#"extern "C" __global__ void mine(float*, float*) { __trap(); }"#;
            println!("{}", run(&mut cuda, &user_kernel(trap, 1)).unwrap_err());
            println!("{}", cuda.add_variable(&[0]).unwrap_err());
        }
        Ok(unknown) => panic!("there is no role `{unknown}`"),
        Err(_) => {}
    }
}

fn spawn(role: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Child {
    let (_, module) = module_path!().split_once("::").unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&format!("{module}::child"), "--exact", "--ignored", "--nocapture"]);
    configure(command.env(ROLE, role).stdout(Stdio::piped())).spawn().unwrap()
}

fn output(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    text
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn the_cache_survives_concurrent_processes_and_damage() {
    let root = tempfile::tempdir().unwrap();
    let compile = || spawn("compile", |command| command.env("PERGRAD_CACHE_DIR", root.path()));
    let _ = [(); 3].map(|()| compile()).map(output);
    let entries = entries(&root.path().join("kernels"));
    assert!(entries.len() >= 2);
    let is_draft = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with('.');
    assert!(!entries.iter().any(is_draft));

    let dates = || entries.iter().map(|path| fs::metadata(path).unwrap().modified().unwrap());
    let before: Vec<_> = dates().collect();
    output(compile());
    assert!(dates().eq(before), "a warm cache is only read");

    entries.iter().for_each(|path| fs::write(path, "damaged").unwrap());
    output(compile());
    assert!(entries.iter().all(|path| fs::read(path).unwrap() != b"damaged"));
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_home_that_cannot_be_written_is_no_obstacle() {
    // Nobody can make a folder inside a file, whereas root ignores permissions.
    let home = tempfile::NamedTempFile::new().unwrap();
    output(spawn("compile", |command| {
        command.env_remove("PERGRAD_CACHE_DIR").env("XDG_CACHE_HOME", home.path())
    }));
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_device_fault_poisons_the_store() {
    let text = output(spawn("fault", |command| command));
    assert!(text.contains("this store was lost to an earlier device fault"), "{text}");
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_plan_runs_whether_or_not_cublas_can_be_captured() {
    for setting in ["0", "1"] {
        output(spawn("repeat", |command| command.env("PERGRAD_SIM_CAPTURE_CUBLAS", setting)));
    }
}

/// On a real GPU the setting does nothing, and the card's own rule is tested.
#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn an_rtx_5090_is_given_no_batch_that_shares_an_operand() {
    output(spawn("share", |command| command.env("PERGRAD_SIM_ARCHITECTURE", "120")));
}

/// Before `sm_80`, kernels copy tiles without `cp.async`, and round to `bf16` by hand.
#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_t4_runs_attention_in_bf16() {
    output(spawn("attend", |command| command.env("PERGRAD_SIM_ARCHITECTURE", "75")));
}

/// Builds a library whose `functions` all fail with `status`, as a toolkit's stubs do.
#[cfg(target_os = "linux")]
fn write_stub(path: &Path, functions: &str, status: i32) {
    let define = |name| format!("int {name}() {{ return {status}; }}\n");
    let source = path.with_extension("c");
    fs::write(&source, String::from_iter(functions.split(' ').map(define))).unwrap();
    let built = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &source]).status();
    assert!(built.unwrap().success());
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn stubs_on_the_library_path_are_passed_over_under_any_name() {
    let root = tempfile::tempdir().unwrap();
    let folders = ["stubs", "copied"].map(|name| root.path().join(name));
    for folder in &folders {
        fs::create_dir(folder).unwrap();
        write_stub(&folder.join("libcuda.so"), "cuInit cuDriverGetVersion", 34);
        write_stub(&folder.join("libnvrtc.so"), "nvrtcVersion", -1);
        write_stub(&folder.join("libcublas.so"), "cublasGetProperty", 1);
        for (name, version) in [("libcuda.so", 1), ("libnvrtc.so", 13), ("libcublas.so", 13)] {
            fs::copy(folder.join(name), folder.join(format!("{name}.{version}"))).unwrap();
        }
    }
    let real = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = env::join_paths(folders.into_iter().chain(env::split_paths(&real))).unwrap();
    output(spawn("repeat", |command| command.env("LD_LIBRARY_PATH", &path)));
}

/// The driver is there, with nothing else that a search could find but what the system has.
#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn auto_says_what_a_gpu_lacks() {
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let drivers = env::split_paths(&path).filter(|folder| folder.join("libcuda.so.1").exists());
    let path = env::join_paths(drivers).unwrap();
    let choose = |devices| {
        output(spawn("choose", |command| {
            for name in ["PERGRAD_CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "HOME", "PATH"] {
                command.env_remove(name);
            }
            command.env("LD_LIBRARY_PATH", &path).env("PERGRAD_SIM_DEVICES", devices)
        }))
    };
    let text = choose("1");
    let says_what_to_install = text.contains("GPU is not used") && text.contains("pip install");
    assert_eq!(says_what_to_install, text.contains("chose cpu"), "{text}");
    assert!(!choose("0").contains("NVIDIA driver"), "no GPU is no cause for a warning");
}

/// Whichever libraries this machine lacks, asking is safe and the answer says what to install.
#[test]
fn missing_libraries_are_an_error_and_not_a_panic() {
    let text = output(spawn("describe", |command| command.env_remove("LD_LIBRARY_PATH")));
    assert!(text.contains("Ok(\"found\")") || text.contains("help: "), "{text}");
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn nvrtc_is_found_in_a_wheel_that_the_loader_cannot_see() {
    // A copy of the NVRTC that this process uses, laid out as pip would.
    descriptions().unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let loaded = maps
        .lines()
        .filter(|line| line.contains("/libnvrtc.so"))
        .find_map(|line| Path::new(&line[line.find('/')?..]).parent()?.canonicalize().ok());
    let loaded = loaded.unwrap();
    let environment = tempfile::tempdir().unwrap();
    let wheel = environment.path().join("lib/python3.12/site-packages/nvidia/cuda_nvrtc");
    fs::create_dir_all(&wheel).unwrap();
    std::os::unix::fs::symlink(&loaded, wheel.join("lib")).unwrap();

    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let others =
        env::split_paths(&path).filter(|path| path.canonicalize().is_ok_and(|p| p != loaded));
    let path = env::join_paths(others).unwrap();
    let variables = [
        ("LD_LIBRARY_PATH", &*path),
        ("VIRTUAL_ENV", environment.path().as_ref()),
        ("PERGRAD_CACHE_DIR", OsStr::new("")),
    ];
    output(spawn("compile", |command| command.envs(variables)));
}
