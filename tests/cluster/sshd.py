"""OpenSSH's own server on made-up hosts, with keys and settings that are only theirs."""

import subprocess

from harness.toolchains import ENVS, need

# sshd needs a user and a folder to drop its privileges to. Both exist only on that host.
_START = """
mount -t tmpfs run /run
mount -t tmpfs var /var
mkdir /var/empty
echo 'root:*:0:0::/dev/shm:/bin/bash' >/run/passwd
echo 'sshd:*:101:65534::/var/empty:/bin/false' >>/run/passwd
mount --bind /run/passwd /etc/passwd
exec "$@"
"""


def serve(jobs, hosts):
    """Returns the command that logs in to them. The servers end with the hosts."""
    need("openssh")
    tools = ENVS / "openssh/bin"
    folder = jobs.folder
    for key in ("host", "user"):
        keygen = [tools / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(keygen, check=True, timeout=60)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\n"
        "PidFile none\nPermitRootLogin yes\nPasswordAuthentication yes\nAcceptEnv TEST_MARK\n"
    )
    (folder / "ssh_config").write_text(
        "".join(f"Host alias-of-{host.name}\nHostName {host.address}\n" for host in hosts)
        + f"Host *\nIdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
        "SendEnv TEST_MARK\n"
    )
    for host in hosts:
        log = folder / f"{host.name}.log"
        server = [tools / "sshd", "-f", folder / "sshd_config", "-E", log]
        command = [*host.enter, "sh", "-ec", _START, "sh", *server]
        env = {name: value for name, value in jobs.env.items() if name != "TEST_MARK"}
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=True, timeout=60)
        jobs.until(lambda log=log: "Server listening" in log.read_text())
    return f"{tools}/ssh -F {folder}/ssh_config"
