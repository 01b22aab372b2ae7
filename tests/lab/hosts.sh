#!/usr/bin/env bash
# Three hosts with a real sshd, each in a network namespace, and a fourth namespace for the head.
# Nothing can leave them. Needs root.
#   hosts.sh up|down NAME FOLDER
#   ip netns exec NAME-head ssh -F FOLDER/ssh_config n1
set -euo pipefail
action=$1 name=$2 folder=$3

if [ "$action" = down ]; then
  for space in "$name"-{n1,n2,n3,head}; do
    [ -e "/run/netns/$space" ] || continue
    ip netns pids "$space" | xargs --no-run-if-empty kill -KILL || true
    ip netns delete "$space"
  done
  exit
fi

mkdir -p "$folder" /run/sshd
for key in user host; do ssh-keygen -q -t ed25519 -N "" -f "$folder/$key"; done
cat >"$folder/sshd_config" <<END
HostKey $folder/host
AuthorizedKeysFile $folder/user.pub
StrictModes no
UsePAM no
PidFile none
Banner $folder/banner
SetEnv HOME=$folder
END
echo "Authorised users only." >"$folder/banner"
echo "10.77.0.* $(cat "$folder/host.pub")" >"$folder/known_hosts"

ip netns add "$name-head"
ip -n "$name-head" link add switch type bridge
ip -n "$name-head" address add 10.77.0.254/24 dev switch
for link in lo switch; do ip -n "$name-head" link set "$link" up; done
for number in 1 2 3; do
  space=$name-n$number
  ip netns add "$space"
  ip -n "$name-head" link add "to-n$number" type veth peer name eth0 netns "$space"
  ip -n "$name-head" link set "to-n$number" master switch up
  ip -n "$space" address add "10.77.0.$number/24" dev eth0
  for link in lo eth0; do ip -n "$space" link set "$link" up; done
  ip netns exec "$space" unshare --uts sh -c 'hostname "$0" && exec /usr/sbin/sshd -f "$1" -E "$2"' \
    "n$number" "$folder/sshd_config" "$folder/n$number.log"
  printf 'Host n%s\n  HostName 10.77.0.%s\n' "$number" "$number" >>"$folder/ssh_config"
done
cat >>"$folder/ssh_config" <<END
Host *
  IdentityFile $folder/user
  IdentitiesOnly yes
  UserKnownHostsFile $folder/known_hosts
END
