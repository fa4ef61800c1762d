from ui_helpers import ended


def test_a_job_is_the_ordinary_command(site, client):
    job = ended(site.jobs, site.jobs.submit("Version", ["--version"]))
    seen = client.get(f"/api/jobs/{job.id}").json()
    assert (seen["state"], seen["log"][:9]) == ("finished", "fitbooth ")
