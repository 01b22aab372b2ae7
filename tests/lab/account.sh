#!/usr/bin/env bash
# Runs a command as "burner", who is not root, under the real sudo. The account and its sudoers
# exist only in a mount namespace of the command's own. Needs root.
#   account.sh SUDOERS FOLDER... -- COMMAND...      (the account can reach each FOLDER)
set -euo pipefail
[ "$1" = --inside ] || exec unshare --mount --propagation private "$0" --inside "$@"
sudoers=$2 stage=/etc/sudoers.d folders=()
shift 2
while [ "$1" != -- ]; do folders+=("$1") && shift; done
shift

mount -t tmpfs tmpfs "$stage" # a folder that is sure to exist, and that nothing here needs
{ cat /etc/passwd && echo 'burner:*:54321:54321::/:/bin/sh'; } >"$stage/passwd"
{ echo 'Defaults env_reset, !fqdn, !syslog, !pam_session, !mailerpath' && cat "$sudoers"; } >"$stage/sudoers"
chmod 440 "$stage/sudoers"
for file in passwd sudoers; do mount --bind "$stage/$file" "/etc/$file"; done

# A private folder above one of them, such as root's home, is replaced by one that holds no more.
for n in "${!folders[@]}"; do mkdir "$stage/$n" && mount --bind "${folders[n]}" "$stage/$n"; done
for folder in "${folders[@]}"; do
  while folder=$(dirname "$folder") && [ "$folder" != / ]; do
    if [ -d "$folder" ] && [[ $(stat -c %A "$folder") != *[xt] ]]; then
      mount -t tmpfs -o mode=755 tmpfs "$folder"
    fi
  done
done
for n in "${!folders[@]}"; do mkdir -p "${folders[n]}" && mount --bind "$stage/$n" "${folders[n]}"; done

cd /
exec setpriv --reuid=54321 --regid=54321 --clear-groups "$@"
