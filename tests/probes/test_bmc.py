"""BMCs, feeds and switches: Redfish over real TLS, and real ipmitool against ipmi_sim."""

import json
import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from bmcs import ROOT, IpmiSim, RedfishServer, collection, ref
from machine import wait_until

from pytest_burnin.formats import bmc as rules
from pytest_burnin.formats import ipmitool, redfish
from pytest_burnin.formats.bmc import Firmware, Readings, Supply
from pytest_burnin.probes.bmc import access, https, ipmi, walk
from pytest_burnin.probes.bmc import redfish as redfish_client
from pytest_burnin.probes.bmc.access import login_of
from pytest_burnin.probes.bmc.client import open_bmc
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.spec.facility import BmcSpec, FeedSpec, Login

ENTRIES = "Systems/1/LogServices/SEL/Entries"
WRONG = "wr0ng-pw"
both_schemas = pytest.mark.parametrize("schema", ["new", "old"])


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(need, tmp_path, stack):
    need("openssl")
    return lambda *args, **more: stack.enter_context(RedfishServer(tmp_path, *args, **more))


@pytest.fixture
def simulate(need, tmp_path, stack):
    need("ipmitool")
    need("ipmi_sim")
    return lambda **more: stack.enter_context(IpmiSim(tmp_path, **more))


@pytest.fixture
def connect(stack):
    def connect(lab, address=None, **changes):
        keys = {key: value for key, value in (lab.login | changes).items() if value is not None}
        return stack.enter_context(closing(open_bmc(address or lab.address, BmcSpec(**keys))))

    return connect


def problem(call, signature):
    """Its message. No problem may show the address, nor a password even among the locals."""
    with pytest.raises(CannotJudge) as caught:
        call()
    assert caught.value.findings[0].signature == signature, caught.value
    assert "127.0.0.1" not in str(caught.value)
    shown = str(caught.getrepr(showlocals=True, funcargs=True, truncate_locals=False))
    assert "s3cret" not in shown and WRONG not in shown and "Basic " not in shown
    return str(caught.value)


def states(bmc):
    return [(supply.working, supply.detail == "absent") for supply in bmc.readings().supplies]


def test_the_corpus_gives_its_expected_values():
    if not (folder := os.environ.get("BURNIN_CORPUS")):
        pytest.skip("BURNIN_CORPUS names no folder of real tool output")
    kinds = set()
    for name, entry in json.loads(Path(folder, "expected.json").read_text()).items():
        kind = name.partition("/")[0]
        if kind == "redfish":
            resource = json.loads(Path(folder, name).read_text())
            heat = redfish.temperatures(resource)
            supplies = redfish.supplies(redfish.objects(resource, "PowerSupplies"))
            absent = [
                sensor
                for sensor in redfish.objects(resource, "Temperatures")
                if redfish.text(sensor, "Status", "State") == "Absent"
            ]
            found = {
                "power_consumed_watts": redfish.watts(resource),
                "power_supplies": len(supplies),
                "power_supply_health": Counter("OK" if s.working else s.detail for s in supplies),
                "temperature_sensors": len(heat) + len(absent),
                "fans": len(redfish.objects(resource, "Fans")),
                "max_reading_celsius": max((t.celsius for t in heat if t.celsius), default=None),
            }
        elif kind == "ipmitool":
            output = Path(folder, name).read_text()
            sensors = ipmitool.sensors(output)
            found = {
                "rows": len(sensors),
                "rows_out_of_threshold": sum(s.status[-2:] in ("nc", "cr", "nr") for s in sensors),
                "cpu_temp_c": dict(t[:2] for t in ipmitool.temperatures(sensors)).get("CPU Temp"),
                **{
                    f"{which.lower()}_watts": ipmitool.dcmi_watts(output, which)
                    for which in ("Instantaneous", "Maximum", "Average")
                },
            }
        else:
            continue
        kinds.add(kind)
        assert {key: found[key] for key in entry["expect"]} == entry["expect"], name
    assert kinds == {"redfish", "ipmitool"}


@both_schemas
def test_redfish_reads_the_whole_server_and_then_polls_cheaply(serve, connect, schema, monkeypatch):
    lab, proxy = serve(schema), serve()
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    bmc = connect(lab)
    assert lab.requests == []
    supplies = [Supply(name, True, "Enabled, OK") for name in ("PSU1", "PSU2")]
    assert bmc.readings() == Readings(5200, 24, supplies, {})
    lab.requests.clear()
    lab.watts, lab.inlet = 9000, 31.5
    assert bmc.readings() == Readings(9000, 31.5, supplies, {})
    assert len(lab.requests) == {"new": 5, "old": 2}[schema]


@both_schemas
def test_redfish_tells_a_failed_fan_from_a_doubted_one_and_an_empty_bay(serve, connect, schema):
    lab = serve(schema)
    lab.fans |= {"FAN2": "failed", "FAN4": "no_input", "FAN5": "unknown"}
    assert connect(lab).fans() == [
        ("FAN1", True, "Enabled, OK"),
        ("FAN2", False, "Enabled, Critical"),
        ("FAN4", None, "UnavailableOffline, Warning"),
        ("FAN5", None, "no status"),
    ]


def test_a_fan_that_stands_is_in_doubt_and_a_supplys_is_not_the_servers():
    rows = "FAN1 | 01h | ok | 29.1 | 0 RPM\nPSU2 Fan | 02h | lcr | 10.2 | 0 RPM\n"
    assert ipmitool.fans(ipmitool.sensors(rows)) == [("FAN1", None, "0 RPM, ok")]
    still = {"Name": "Fan 1", "Reading": 0, "Status": {"Health": "OK"}}
    assert redfish.fans([still]) == [("Fan 1", None, "OK, no speed")]


FINE = {"State": "Enabled", "Health": "OK"}


def with_sensors(lab, **sensors):
    paths = {f"Chassis/1/Sensors/{name}": sensor for name, sensor in sensors.items()}
    lab.overrides |= paths | {
        "Chassis/1": lab.resources()["Chassis/1"] | {"Sensors": ref("Chassis/1/Sensors")},
        "Chassis/1/Sensors": collection(*paths),
    }


def test_fans_that_are_only_sensors_are_found_by_what_they_measure(serve, connect):
    lab = serve()
    lab.fans = {}
    turning = {"ReadingType": "Rotational", "Reading": 6000, "Status": FINE}
    with_sensors(
        lab,
        Tach1=turning,
        FAN_2=turning | {"Reading": 0, "Thresholds": {"LowerCritical": {"Reading": 2204}}},
        FAN_3=turning | {"Reading": None},
        FAN_4=turning | {"Status": {"State": "Absent", "Health": "Critical"}},
        FAN_5=404,
        FAN_1_PWM={"ReadingType": "Percent", "Reading": 30, "Status": FINE},
        PSU1_FAN=turning | {"Reading": 0},
    )
    found = {fan.name: fan.working for fan in connect(lab).fans()}
    assert found == {"Tach1": True, "FAN_2": False, "FAN_3": None, "FAN_5": None}


@pytest.mark.parametrize(
    ("change", "working"),
    [
        ({}, True),
        ({"Reading": 0}, None),
        ({"Reading": 0, "Thresholds": {"LowerCritical": {"Reading": 0}}}, False),
        ({"Reading": None}, None),
        ({"Status": {"State": "Disabled"}}, None),
        ({"Status": {"Health": "Critical"}}, False),
    ],
)
def test_a_supply_with_no_status_is_judged_by_its_own_sensors(serve, connect, change, working):
    lab = serve()
    lab.supplies = {"PSU1": "unknown", "PSU10": "unknown"}
    power = {"ReadingType": "Power", "Reading": 351, "Status": FINE}
    with_sensors(lab, PWR_PSU1=power | change, PWR_PSU10=power)
    assert [supply.working for supply in connect(lab).readings().supplies] == [working, True]


@pytest.mark.parametrize(
    ("resource", "expected"),
    [
        ({"DetectorState": "OK", "Status": FINE}, False),
        ({"DetectorState": "Warning"}, True),
        ({"DetectorState": "Critical", "Status": {"State": "Degraded"}}, True),
        ({"DetectorState": "OK", "Status": {"Health": "Critical"}}, None),
        ({"DetectorState": "Unavailable", "Status": FINE}, None),
        ({"DetectorState": "Absent", "Status": {"Health": "Critical"}}, "not fitted"),
        ({"Reading": 0.4, "Status": {"Health": "Critical"}}, True),
        ({}, None),
    ],
)
def test_a_broken_leak_detector_is_neither_wet_nor_dry(resource, expected):
    found = redfish.leak_detector("one", resource)
    assert (found.wet if found else "not fitted") == expected


def test_leak_detectors_are_found_in_each_place_that_the_schemas_allow(serve, connect):
    def found():
        return {each.name: each.wet for each in connect(lab).leak_detectors()}

    lab = serve()
    assert found() == {}
    with_sensors(lab, CPU_Leak={"Status": FINE}, CPU_Temp={"Status": {"Health": "Critical"}})
    assert found() == {"CPU_Leak": False}
    lab.overrides |= {
        "Chassis/1/ThermalSubsystem": {"LeakDetection": ref("Detection")},
        "Detection": {"LeakDetectorGroups": [{"Detectors": [{"DataSourceUri": f"{ROOT}/Rope"}]}]},
        "Rope": {"DetectorState": "Critical"},
    }
    assert found() == {"Rope": True}
    lab.overrides["Detection"] = {"LeakDetectors": ref("Detectors")}
    lab.overrides["Detectors"] = collection("Rope", "Unserved")
    assert found() == {"Rope": True, "Unserved": None}
    lab.overrides = {"Chassis/1": 403}
    problem(found, "bmc.forbidden")
    lab.overrides, lab.detectors = {}, {"Plate": "OK"}
    assert found() == {"Plate": False}


def test_ipmi_sees_a_leak(simulate, connect):
    lab = simulate()
    bmc = connect(lab)
    assert bmc.leak_detectors() == [("CPU_Leak", False, "State Deasserted")]
    lab.set_leak(True)
    wait_until(lambda: bmc.leak_detectors() == [("CPU_Leak", True, "State Asserted")], 10)


def test_a_leak_sensor_whose_states_ipmitool_cannot_name_is_not_dry(simulate, connect):
    [detector] = connect(simulate(leak_states=0x70)).leak_detectors()
    assert detector.wet is None and "Redfish" in detector.detail


def test_ipmitools_bars_inside_a_dell_entry_hide_no_uncorrectable_error(simulate, connect):
    lab = simulate(maker=674)
    bmc = connect(lab)
    before = len(bmc.events())
    for correctable_or_not in (0xA0, 0xA1):
        lab.add_event(0x0C, correctable_or_not, 0, 1)
    wait_until(lambda: len(bmc.events()) == before + 2, 10)
    gained = bmc.events()[before:]
    assert "Uncorrectable ECC (UnCorrectable ECC | " in gained[1].message
    assert [event.severity for event in gained] == ["warning", "critical"]


def test_ipmi_forgives_a_stray_refusal_and_gives_up_after_three(
    simulate, connect, runs, monkeypatch
):
    monkeypatch.setattr(access, "SECONDS_AFTER_A_STRAY_REFUSAL", (0, 0))
    lab = simulate()
    bmc, so_far = connect(lab), runs()
    bmc.log_in()
    lab.password_file.write_text(WRONG)
    for _ in range(2):
        problem(bmc.log_in, "bmc.login_refused")
    assert len(so_far()) == 1 + 3


MANAGER = {"Links": {"OriginOfCondition": ref("Managers/BMC")}}


@pytest.mark.parametrize(
    ("message", "more", "is_its_own"),
    [
        ("xyz.openbmc_project.Common.Error.InternalFailure", {}, True),
        ("xyz.openbmc_project.Common.Device.Error.ReadFailure", {}, False),
        ("It failed.", {"MessageId": "Base.1.18.InternalError"}, True),
        ("See there.", {"MessageId": "Base.1.18.ConditionInRelatedResource"}, False),
        ("ProcessCPU_pldmd sensor crossed a critical high threshold going high.", {}, True),
        ("CPU0_Temp sensor crossed a critical high threshold going high.", {}, False),
        ("Login failed for root", {}, True),
        ("BMC reset due to Watchdog", {}, True),
        ("The BMC has reset the host", {}, False),
        ("Its storage is full", MANAGER, True),
        ("Fan 3 has failed", MANAGER, False),
        ("CATERR is asserted", MANAGER, False),
        ("DIMMA1 is disabled", MANAGER, False),
        ("Two GPUs are gone", MANAGER, False),
        ("Pump 1 has stopped", MANAGER, False),
        ("Event_Type : IERR", MANAGER | {"EntryType": "SEL"}, False),
        ("Nobody has seen this before", {}, False),
    ],
)
def test_an_entry_about_the_bmc_is_told_from_one_about_the_server(message, more, is_its_own):
    entry = {"Severity": "Critical", "Message": message, **more}
    event = redfish.event(f"{ROOT}/Managers/BMC/LogServices/EventLog", entry)
    assert (event.severity, event.of_the_bmc) == ("critical", is_its_own)


def test_a_critical_threshold_is_critical_whatever_the_entry_states():
    def severity(which):
        entry = {"Severity": "OK", "MessageId": f"OpenBMC.0.1.SensorThresholdCritical{which}"}
        return redfish.event("SEL", entry).severity

    assert (severity("HighGoingHigh"), severity("HighGoingLow")) == ("critical", "ok")


def test_ipmi_sees_a_fan_stop(simulate, connect):
    lab = simulate()
    bmc = connect(lab)
    assert bmc.fans() == [("FAN1", True, "6000 RPM, ok")]
    lab.rpm = 100
    wait_until(lambda: bmc.fans() == [("FAN1", False, "100 RPM, lcr")], 10)


@both_schemas
@pytest.mark.parametrize("value", [None, 0, "n/a", True, float("nan")])
def test_a_missing_reading_is_not_a_zero_nor_a_parts(serve, connect, schema, value):
    lab = serve(schema)
    lab.watts, lab.inlet, lab.supplies = value, value, {}
    bmc = connect(lab)
    read = bmc.readings()
    assert (read.watts, read.inlet, read.supplies) == (None, None, None)
    assert set(read.unread) == {"watts", "inlet", "supplies"}
    lab.watts = 700
    assert bmc.readings().watts == 700


@both_schemas
def test_a_lost_supply_differs_from_an_empty_bay(serve, connect, schema):
    lab = serve(schema)
    lab.supplies = {"PSU1": "ok", "PSU2": "ok", "PSU3": "absent", "PSU4": "unknown"}
    bmc = connect(lab)
    assert states(bmc) == [(True, False), (True, False), (False, True), (None, False)]
    lab.supplies = {"PSU2": "no_input", "PSU3": "absent", "PSU4": "failed"}
    assert states(bmc) == [(False, True), (False, False), (False, True), (False, False)]


def test_power_falls_back_on_the_old_schema_and_then_a_sensor(serve, connect):
    lab = serve("old")
    more = {name: ref(f"Chassis/1/{name}") for name in ("EnvironmentMetrics", "Sensors")}
    lab.overrides = {
        "Chassis/1": lab.resources()["Chassis/1"] | more,
        "Chassis/1/Sensors": collection("Chassis/1/Sensors/PWR_GPU", "Chassis/1/Sensors/PWR_SYS"),
        "Chassis/1/Sensors/PWR_SYS": {"ReadingType": "Power", "Reading": 1950},
        "Chassis/1/Thermal": 403,
    }
    bmc = connect(lab)
    assert bmc.readings().watts == 5200
    lab.watts = None
    read = bmc.readings()
    assert read.watts == 1950 and "may not read" in read.unread["inlet"]


@pytest.mark.parametrize(
    ("sensors", "expected"),
    [
        ([("PSU1 Inlet", 40), ("GPU Inlet Temp", 45), ("System Board Inlet Temp", 22)], 22),
        ([("15-Board Inlet", 30), ("01-Inlet Ambient", 20, True)], 20),
        ([("Sensor 7", 21, True), ("CPU", 60), ("P/S 1 Inlet", 33)], 21),
        ([("TEMP_HSC", 70, True), ("TEMP_AMBIENT", 23, True), ("TEMP_X", 50, True)], 23),
        ([("Inlet Temp", None), ("PSU1 Inlet", 40)], None),
        ([("CPU", 60), ("PSU1 Inlet", 40)], 40),
    ],
)
def test_the_inlet_is_the_servers_own(sensors, expected):
    assert rules.inlet([rules.Temperature(*each) for each in sensors]).celsius == expected


@both_schemas
def test_the_log_is_read_whole_and_a_reused_id_is_a_new_entry(serve, connect, schema):
    lab = serve(schema)
    lab.page_size = 2
    bmc = connect(lab)
    assert bmc.events() == []
    for severity in ("Critical", "OK", "Warning", None, "Critical"):
        lab.add_event("Something happened", severity)
    before = bmc.events()
    assert [e.severity for e in before] == ["critical", "ok", "warning", "warning", "critical"]
    assert bmc.events() == before
    lab.events.clear()
    lab.add_event("Something happened")
    assert bmc.events()[0].key not in {event.key for event in before}


@pytest.mark.parametrize(
    ("log", "overrides", "signature"),
    [
        ({"ServiceEnabled": False}, {}, "bmc.log_full"),
        ({"OverWritePolicy": "NeverOverWrites", "MaxNumberOfRecords": 1}, {}, "bmc.log_full"),
        ({}, {"Systems/1/LogServices": collection()}, "bmc.no_log"),
        ({}, {ENTRIES: 404}, "bmc.bad_answer"),
        ({}, {ENTRIES: {"Name": "no members"}}, "bmc.bad_answer"),
        ({}, {ENTRIES: {"Members": [], "Members@odata.count": 3}}, "bmc.bad_answer"),
        (
            {},
            {ENTRIES: {"Members": [{}], "Members@odata.nextLink": f"{ROOT}/{ENTRIES}?again"}},
            "bmc.bad_answer",
        ),
    ],
)
def test_a_log_that_could_hide_a_fault_is_not_judged(serve, connect, log, overrides, signature):
    lab = serve()
    lab.add_event("Powered on", "OK")
    lab.log, lab.overrides = log, overrides
    problem(connect(lab).events, signature)


def test_firmware_is_what_runs_under_names_that_like_servers_share(serve, connect):
    lab = serve()
    lab.firmware = {
        "Installed-1-2.3__BIOS.Setup.1-1": "2.3",
        "Current-1-2.3__BIOS.Setup.1-1": "2.3",
        "Previous-1-2.2__BIOS.Setup.1-1": "2.2",
        "Backup_BMC": "1.0",
        "HGX_FW_ERoT_NVSwitch_0": "4",
        "HGX_FW_NVSwitch_0": "N/A",
        "CX7_0": "28.39",
        "Slot_3_UEFI": "14.3",
    }
    lab.overrides["UpdateService/FirmwareInventory/CX7_0"] = 404
    lab.overrides["Managers/1"] = {"FirmwareVersion": "7.1"}
    assert connect(lab).firmware() == [
        Firmware("BIOS.Setup.1-1", "bios", "2.3"),
        Firmware("HGX_FW_ERoT_NVSwitch_0", "other", "4"),
        Firmware("HGX_FW_NVSwitch_0", "nvswitch", None),
        Firmware("CX7_0", "nic", None),
        Firmware("Slot_3_UEFI", "other", "14.3"),
        Firmware("BMC", "bmc", "7.1"),
    ]


@pytest.mark.parametrize("mode", ["pdu", "shelf", "server"])
def test_a_feed_gives_the_racks_draw_or_says_that_it_cannot(serve, connect, mode):
    lab = serve(mode=mode)
    feed = connect(lab)
    for lab.watts in (None, 41000, 0, None, 42000):
        if lab.watts:
            assert feed.rack_watts() == lab.watts
        else:
            problem(feed.rack_watts, "bmc.no_reading")


def test_chained_pdus_are_added_only_when_all_of_them_read(serve, connect):
    lab, units = serve(mode="pdu"), "PowerEquipment/RackPDUs"
    lab.overrides = {
        units: collection(f"{units}/1", f"{units}/2"),
        f"{units}/2": {"Mains": ref("mains")},
        "mains": collection("mains/A"),
        "mains/A": {"PowerWatts": {"Reading": 800}},
    }
    feed = connect(lab)
    assert feed.rack_watts() == 6000
    lab.watts = None
    problem(feed.rack_watts, "bmc.no_reading")


def test_a_switchs_version_is_not_its_managers(serve, connect):
    lab = serve(mode="switch")
    assert connect(lab).switch_version() == "3.11"
    lab.firmware["Switch"] = ""
    problem(connect(lab).switch_version, "bmc.no_reading")


def test_a_refused_redfish_login_is_tried_once_by_all_threads(serve, connect):
    lab = serve()
    lab.password_file.write_text(WRONG)
    bmc = connect(lab)
    calls = [bmc.log_in, bmc.readings, bmc.events, bmc.firmware, bmc.rack_watts]
    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(done.exception() for done in [pool.submit(call) for call in calls])
    lab.requests.clear()
    for call in calls:
        problem(call, "bmc.login_refused")
    assert (lab.logins_refused, lab.requests) == (1, [])


def test_tls_is_verified_unless_the_inventory_says_otherwise(serve, connect):
    lab = serve()
    assert "ca_file" in problem(connect(lab, ca_file=None).log_in, "bmc.tls")
    problem(connect(lab, ca_file=str(lab.password_file)).log_in, "bmc.tls")
    problem(connect(lab, f"http://{lab.address}").log_in, "bmc.bad_address")
    assert lab.requests == []
    connect(lab, ca_file=None, verify_tls=False).log_in()
    connect(lab, f"https://{lab.address}/redfish/v1/").log_in()


def test_addresses():
    assert access.host_and_port("::1") == ("::1", None)
    assert access.host_and_port("[::1]:8443") == ("::1", 8443)
    assert str(https._origin("https://[::1]:8443/")) == "https://[::1]:8443/"
    for address in ("", "a b", "a:0", "a:99999", "u:p@a", "[a]"):
        problem(lambda address=address: access.host_and_port(address), "bmc.bad_address")


def test_the_password_is_not_sent_to_another_address(serve, connect):
    lab, other = serve(), serve()
    elsewhere = f"https://{other.address}{ROOT}/Systems"
    for override in (
        lambda handler: handler.answer(307, Location=elsewhere),
        {"Members": [{"@odata.id": elsewhere}]},
    ):
        lab.overrides["Systems"] = override
        assert "another address" in problem(connect(lab).events, "bmc.bad_answer")
    assert other.requests == []
    lab.overrides["Systems"] = lambda handler: handler.answer(308, Location=f"{ROOT}/Moved")
    lab.overrides["Moved"] = collection("Systems/1")
    assert connect(lab).events() == []


@pytest.fixture
def pauses(monkeypatch):
    """The client's sleeps, which take no time."""
    slept = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(slept), sleep=slept.append)
    for module in (access, https, walk):
        monkeypatch.setattr(module, "time", clock)
    return slept


def in_turn(*answers, at=ENTRIES):
    waiting = list(answers)
    return lambda path: waiting.pop(0) if path == at and waiting else None


def test_stray_refusals_of_a_good_password_are_forgiven(serve, connect, pauses):
    lab = serve()
    bmc = connect(lab)
    for _ in range(3):
        lab.trouble = in_turn((401, {}), (401, {}))
        assert bmc.events() == []
    assert sum(pauses) == pytest.approx(3 * 32, abs=1)


def test_a_password_that_is_changed_during_the_run_is_tried_three_times(serve, connect, pauses):
    lab = serve()
    bmc = connect(lab)
    bmc.log_in()
    lab.password = "another"
    calls = [bmc.events, bmc.firmware, bmc.fans, bmc.leak_detectors] * 2
    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(done.exception() for done in [pool.submit(call) for call in calls])
    problem(bmc.readings, "bmc.login_refused")
    assert lab.logins_refused == 3


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("retry_after", "times", "waited"),
    [(None, 4, 3), ("20", 1, 20), ("soon", 1, 0.2), ("Thu, 01 Jan 1970 00:00:50 GMT", 1, 40)],
)
def test_a_busy_bmc_is_waited_for(serve, connect, pauses, status, retry_after, times, waited):
    lab = serve()
    lab.clock = 10  # it has never been set
    lab.add_event("Powered on", "OK")
    lab.trouble = in_turn(*[(status, {"Retry-After": retry_after} if retry_after else {})] * times)
    assert len(connect(lab).events()) == 1
    assert sum(pauses) == pytest.approx(waited, abs=0.19)


@pytest.mark.parametrize(("status", "signature"), [(429, "unreachable"), (503, "bad_answer")])
def test_a_wait_beyond_the_deadline_is_honoured_by_later_calls(
    serve, connect, pauses, status, signature
):
    lab = serve()
    bmc = connect(lab)
    lab.trouble = in_turn((status, {"Retry-After": 400}))
    for _ in range(2):
        problem(bmc.events, f"bmc.{signature}")
    assert lab.requests.count(ENTRIES) == 1 and not sum(pauses)
    if status == 503:
        assert bmc.readings().watts == 5200
    pauses.append(400)
    assert bmc.events() == []


def test_a_failing_server_is_asked_twice_and_one_that_hangs_up_is_unreachable(serve, connect):
    lab = serve()
    bmc = connect(lab)
    lab.overrides["Managers"] = 500
    problem(bmc.log_in, "bmc.bad_answer")
    assert lab.requests.count("Managers") == 2
    lab.overrides.clear()
    bmc.log_in()
    lab.overrides["Managers"] = lambda handler: setattr(handler, "close_connection", True)
    problem(bmc.log_in, "bmc.unreachable")


def test_a_server_that_trickles_meets_the_deadline(serve, connect, monkeypatch):
    def trickle(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        for _ in range(200):
            handler.wfile.write(b"x")
            time.sleep(0.05)

    lab = serve()
    bmc = connect(lab)
    bmc.log_in()
    lab.overrides["Chassis"] = trickle
    with monkeypatch.context() as patch:
        patch.setattr(redfish_client, "SECONDS", 0.4)
        start = time.monotonic()
        problem(bmc.readings, "bmc.unreachable")
        assert time.monotonic() - start < 5
    lab.overrides.clear()
    assert bmc.readings().watts == 5200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_password_file_works_however_it_was_saved(serve, connect, encoding):
    lab = serve(password=" pä:ss ")
    lab.password_file.write_bytes(f"{lab.password}\r\n".encode(encoding))
    connect(lab).log_in()


def test_a_missing_password_is_named_before_anything_is_sent(serve, connect, monkeypatch):
    lab = serve()
    by_variable = connect(lab, password_file=None, password_env="LAB_BMC_PASSWORD")
    assert "LAB_BMC_PASSWORD" in problem(by_variable.log_in, "bmc.no_password")
    problem(connect(lab, user=None).log_in, "bmc.no_password")
    lab.password_file.write_text(f"admin\n{lab.password}\n")
    problem(connect(lab).log_in, "bmc.no_password")
    lab.password_file.unlink()
    assert str(lab.password_file) in problem(connect(lab).log_in, "bmc.no_password")
    assert lab.requests == []
    monkeypatch.setenv("LAB_BMC_PASSWORD", lab.password)
    by_variable.log_in()


def test_a_feed_takes_what_it_lacks_from_the_bmcs():
    bmcs = BmcSpec(user="a", password_env="A", verify_tls=False)

    def login(**own):
        return login_of(FeedSpec(rack="r", address="pdu", **own), bmcs)

    assert login() == Login(user="a", password_env="A", verify_tls=False)
    assert login(ca_file="c") == Login(user="a", password_env="A", ca_file="c")
    assert login(password_file="f") == Login(user="a", password_file="f")
    assert login(user="b") == Login(user="b")
    assert login_of(Login(user="b"), None) == Login(user="b")


@pytest.fixture
def runs(tmp_path, monkeypatch, need):
    """Starts recording the command lines of the real ipmitool, and gives a way to read them."""

    def record():
        log, wrapper = tmp_path / "runs", tmp_path / "bin/ipmitool"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec {need("ipmitool")} "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
        return lambda: log.read_text().splitlines()

    return record


def test_ipmi_sees_a_rising_inlet_and_its_critical_entry(simulate, connect):
    lab = simulate(user="-odd")
    bmc = connect(lab)
    bmc.log_in()
    read = bmc.readings()
    assert (read.watts, read.inlet, read.unread) == (5200, 24, {})
    assert 0 < len(bmc._polled) < len(bmc._records)  # the fan is not polled
    assert ipmitool.only_sensors(bmc._records, {2}).endswith(b"Total Power")
    assert bmc.firmware()[0] == Firmware("BMC", "bmc", "2.34")
    before = bmc.events()
    lab.inlet = 50
    wait_until(lambda: bmc.readings().inlet == 50, 10)
    (gained,) = [event for event in bmc.events() if event not in before]
    assert gained.severity == "critical" and "Inlet Temp" in gained.message
    lab.inlet = 24
    wait_until(lambda: len(bmc.events()) == len(before) + 2, 10)
    assert [event.severity for event in bmc.events()[-2:]] == ["critical", "ok"]


def test_ipmi_sees_supplies_go(simulate, connect):
    lab = simulate()
    bmc = connect(lab)
    assert states(bmc) == [(True, False), (True, False)]
    lab.set_supply(1, "no_input")
    lab.set_supply(2, "absent")
    wait_until(lambda: states(bmc) == [(False, False), (False, True)], 10)
    assert any(e.severity == "critical" and "AC lost" in e.message for e in bmc.events())


def test_a_full_ipmi_log_is_not_judged(simulate, connect):
    lab = simulate(log_size=1)
    bmc = connect(lab)
    lab.inlet = 50
    wait_until(lambda: bmc.readings().inlet == 50, 10)
    problem(bmc.events, "bmc.log_full")


@pytest.mark.parametrize("wrong", ["password", "user"])
def test_a_refused_ipmi_login_is_tried_once(simulate, connect, runs, monkeypatch, wrong):
    lab = simulate()
    so_far = runs()
    monkeypatch.setenv("IPMITOOL_PASSWORD", lab.password)  # someone else's must not be used
    if wrong == "password":
        lab.password_file.write_text(WRONG)
    bmc = connect(lab, user="nobody" if wrong == "user" else lab.user)
    for call in (bmc.log_in, bmc.readings, bmc.events, bmc.firmware):
        assert "It refused" in problem(call, "bmc.login_refused")
    (command,) = so_far()
    assert WRONG not in command and lab.password not in command


def test_a_silent_ipmi_bmc_is_asked_again_later(simulate, connect, monkeypatch):
    monkeypatch.setattr(ipmi, "TRIES", 1)
    lab = simulate()
    bmc = connect(lab)
    lab.process.send_signal(signal.SIGSTOP)
    problem(bmc.log_in, "bmc.unreachable")
    lab.process.send_signal(signal.SIGCONT)
    bmc.log_in()
    lab.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(ipmi, "SECONDS", 0.3)
    assert "in time" in problem(bmc.log_in, "bmc.unreachable")


def test_the_cipher_suite_is_looked_for_only_once(simulate, connect, runs, monkeypatch):
    monkeypatch.setattr(ipmi, "TRIES", 1)
    lab = simulate()
    problem(connect(lab, cipher_suite=17).log_in, "bmc.cipher_suite")
    so_far = runs()
    bmc = connect(lab, cipher_suite=None)
    bmc.log_in()
    bmc.log_in()
    assert ["-C 3" in command for command in so_far()] == [False, True]


def test_without_ipmitool_it_says_so(simulate, connect, monkeypatch):
    bmc = connect(simulate())
    monkeypatch.setattr(shutil, "which", lambda _: None)
    problem(bmc.log_in, "bmc.no_tool")


@pytest.mark.parametrize(
    ("entry", "severity"),
    [
        ("Memory #0x02 | Uncorrectable ECC | Asserted", "critical"),
        ("Memory #0x02 | Correctable ECC | Asserted", "warning"),
        ("Critical Interrupt #0x04 | Bus Correctable error | Asserted", "warning"),
        ("Temperature T | Upper Non-critical going high | Asserted | Reading 41 > 40", "warning"),
        ("Fan F1 | Lower Critical going low  | Deasserted", "ok"),
        ("Power Supply PS1 | Predictive failure | Asserted", "warning"),
        ("Power Supply PS1 | Presence detected | Deasserted", "warning"),
        ("Power Supply PS Redundancy | Redundancy Lost | Asserted", "critical"),
        ("Processor CPU_CATERR | State Asserted | Asserted", "critical"),
        ("Event Logging Disabled SEL | Log area reset/cleared | Asserted", "ok"),
        ("Processor CPU1 | IERR (CPU 1 | APIC ID 0 ) | Asserted", "critical"),
        ("Processor CPU1 | IERR (CPU 1 | APIC ID 0 ) | Deasserted", "ok"),
        ("Unknown Fatal IO Error | (PCIe Error | Bus:4 Device:0) | Asserted", "critical"),
        ("Unknown Non Fatal PCI Er | (PCIe Error | Bus:4 Device:0) | Asserted", "warning"),
        ("OEM record c1 | 001647 | 0a0b0c0d0e0f", "warning"),
    ],
)
def test_sel_severities(entry, severity):
    (event,) = ipmitool.events(f"  1a |  Pre-Init  |0000000031| {entry}\n")
    assert event.severity == severity


def test_dcmi_that_is_not_measuring_gives_no_reading():
    output = "Instantaneous power reading: {} Watts\nPower reading state is: {}\n"
    assert ipmitool.dcmi_watts(output.format(220, "activated")) == 220
    assert ipmitool.dcmi_watts(output.format(220, "deactivated")) is None
    assert ipmitool.dcmi_watts(output.format(0, "activated")) is None
