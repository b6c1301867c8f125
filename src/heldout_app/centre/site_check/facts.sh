#!/bin/sh
# facts.sh SPOOL APPTAINER FALLBACK: print this host's facts, as lines of "KEY TEXT".
# A key that is left out is unknown. This judges nothing, and writes no file.
spool=$1 apptainer=$2 fallback=$3
on_path=$(command -v apptainer)
PATH=/usr/bin:/bin:/usr/sbin:/sbin LC_ALL=C # as the runner has them
export PATH LC_ALL
exec 2>/dev/null
ours=/usr/local/lib/heldout/bin base=/usr/local/lib/heldout/base.sif config=/etc/heldout

say() { printf '%s\n' "$2" | while IFS= read -r line; do printf '%s %s\n' "$1" "$line"; done; }
output() { key=$1 && shift && text=$("$@") && say "$key" "$text"; }
contents() { if [ -e "$2" ]; then output "$1" cat "$2"; else say "absent" "$1"; fi; }
attempt() {
    key=$1 && shift
    if text=$("$@" 2>&1); then say "try.$key" ok; else say "try.$key" "${text:-it failed}"; fi
}
has() { command -v "$1" >/dev/null; }
# The strings of one key, a line each. A list may span lines.
from_policy() {
    awk -v key="$1" '{ sub(/(^|[ \t])#.*/, "") } /=/ { on = $0 ~ "^ *" key " *=" }
        on { n = split($0, part, "[\"\047]"); for (i = 2; i < n; i += 2) print part[i] }' \
        "$config/${2:-policy.toml}"
}

output host uname -n
output system uname -s
output machine uname -m
output uid id -u
output user id -un
output time date +%s

# Root may do what a job may not.
ordinary() { "$@"; }
if [ "$(id -u)" != 0 ]; then
    say ordinary yes
elif setpriv --reuid=65534 --regid=65534 --clear-groups true; then
    ordinary() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }
    say ordinary yes
fi

for name in user/max_user_namespaces user/max_net_namespaces user/max_mnt_namespaces \
    user/max_pid_namespaces user/max_ipc_namespaces user/max_uts_namespaces \
    kernel/unprivileged_userns_clone kernel/apparmor_restrict_unprivileged_userns \
    kernel/core_pattern kernel/dmesg_restrict; do
    contents "${name%/*}.${name#*/}" /proc/sys/$name
done
contents cmdline /proc/cmdline
output release uname -r
contents swaps /proc/swaps
output memory awk '/^MemTotal:/ { print $2 }' /proc/meminfo
contents mounts /proc/self/mountinfo
contents subuid /etc/subuid
contents subgid /etc/subgid

if has unshare; then
    # A container's user namespace lies inside the runner's.
    attempt user ordinary unshare -Ur unshare -Ur true
    attempt net ordinary unshare -Ur --net true
    attempt mnt ordinary unshare -Ur --mount true
    attempt pid ordinary unshare -Ur --pid --fork --mount-proc true
    attempt ipc ordinary unshare -Ur --ipc true
    attempt uts ordinary unshare -Ur --uts true
fi
if [ -c /dev/fuse ]; then
    attempt fuse ordinary sh -c 'true <>/dev/fuse'
else
    say try.fuse "there is no such device"
fi
# The loader complains, and goes on, if it cannot load a library.
complaint=$(LD_PRELOAD=libseccomp.so.2 sh -c : 2>&1)
say try.libseccomp "${complaint:-ok}"

for name in prlimit setpriv sudo newuidmap newgidmap getcap; do
    [ -x "$(command -v $name)" ] && say programs $name
done
for name in newuidmap newgidmap; do
    if [ -u /usr/bin/$name ] || getcap /usr/bin/$name | grep -q 'cap_set[ug]id'; then
        say privileged $name
    fi
done

first_id() {
    awk -F: -v name="$(id -un)" -v uid="$(id -u)" \
        '($1 == name || $1 == uid) && $3 >= 3 { print $2; exit }' "$1"
}
map_range() {
    unshare -U sh -c 'echo $$; exec sleep 20' | {
        read -r pid || exit
        newuidmap "$pid" 0 "$(id -u)" 1 "$1" "$1" 3 && newgidmap "$pid" 0 "$(id -g)" 1 "$2" "$2" 1
        status=$?
        kill -PIPE "$pid" || kill "$pid"
        exit $status
    }
}
first_uid=$(first_id /etc/subuid) first_gid=$(first_id /etc/subgid)
if [ -n "$first_uid" ] && [ -n "$first_gid" ] && has newuidmap; then
    attempt subids map_range "$first_uid" "$first_gid"
fi

: "${apptainer:=$(from_policy apptainer)}" "${apptainer:=$on_path}" "${apptainer:=$fallback}"
: "${apptainer:=$(command -v apptainer)}"
# With no folder of its own, it makes none in the home.
ask_apptainer() { env -i PATH=$PATH APPTAINER_CONFIGDIR=/dev/null/none "$apptainer" "$@"; }
if [ -n "$apptainer" ]; then
    say apptainer "$apptainer"
    output apptainer.version ask_apptainer --version
    built=$(ask_apptainer buildcfg)
    helpers=$(printf '%s\n' "$built" | sed -n 's/^LIBEXECDIR=//p')/apptainer/bin
    settings=$(printf '%s\n' "$built" | sed -n 's/^APPTAINER_CONF_FILE=//p')
    say apptainer.file "$settings"
    output apptainer.conf sed '/^ *#/d; /^ *$/d' "${settings:-/dev/null/none}"
    contents ecl "$(printf '%s\n' "$built" | sed -n 's/^APPTAINER_CONFDIR=//p')/ecl.toml"
    output base.objects ask_apptainer sif list $base
    output apptainer.libraries ldd "$helpers/starter"
    for name in squashfuse_ll squashfuse; do
        if [ -x "$helpers/$name" ] || has $name; then say apptainer.squashfuse $name; fi
    done
fi

if [ -d $config ] && [ ! -x $config ]; then say closed $config; fi
for file in $ours/node $ours/job $ours/runner $ours/prolog $ours/epilog; do
    [ -x "$file" ] || say lacking "$file"
done
for file in $config/policy.toml $config/node.key $config/node-cert.json; do
    [ -e "$file" ] || say lacking "$file"
done
[ -e $base ] && say base $base
contents policy $config/policy.toml
contents node-policy $config/node-policy.toml
if [ -c /dev/kvm ]; then output kvm.mode stat -c '%a %g' /dev/kvm; else say absent kvm; fi
[ -x "$(from_policy microvm_tools node-policy.toml)/bin/qemu" ] && say microvm.tools yes
contents certificate $config/node-cert.json
runner=$(from_policy runner)
if [ -n "$runner" ]; then
    say runner "$runner"
    output runner.uid id -u "$runner"
    output runner.groups id -G "$runner"
    # sudo reports a stranger's question as an incident, so only these two ask.
    if [ "$(id -u)" = 0 ]; then
        submitter=$(from_policy users | head -n 1)
        attempt sudo sudo -n -l -U "$submitter" -u "$runner" $ours/runner
        output sudo.rules sudo -n -l -U "$submitter"
    elif from_policy users | grep -qxF "$(id -un)"; then
        attempt sudo sudo -n -l -u "$runner" $ours/runner
        output sudo.rules sudo -n -l
    fi
fi
# pam_files NAME DEPTH: a service's PAM file, and those that its session stack includes.
pam_files() {
    for file in "/etc/pam.d/$1" "/usr/lib/pam.d/$1" "$1" ""; do [ -f "$file" ] && break; done
    [ -n "$file" ] && [ "$2" -lt 8 ] || return
    echo "$file"
    awk '$1 == "@include" { print $2 } $1 ~ /^-?session$/ && $2 ~ /^(include|substack)$/ { print $3 }' \
        "$file" | while read -r name; do pam_files "$name" $(($2 + 1)); done
}
(cd / && pam_files sudo 0) | while read -r file; do
    grep -Eq '^[[:space:]]*-?session[^#]*pam_systemd\.so' "$file" && say pam.systemd "$file"
done
[ -d /run/systemd/seats ] && say logind yes # as pam_systemd itself tells
if [ -n "$SLURM_JOB_ID" ] && [ -e "/run/heldout/jobs/$SLURM_JOB_ID" ]; then say marked yes; fi

say spool "$spool"
if [ -d "$spool" ]; then
    output spool.type stat -f -c %T "$spool"
    [ -w "$spool" ] && say spool.writable yes
else
    say absent spool
fi
say end yes
