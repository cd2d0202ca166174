@echo off
rem Installs the latest codehamr release in LOCALAPPDATA\Programs\codehamr, or in PREFIX\bin if PREFIX is set.
rem Nothing is replaced until the download has matched its SHA-256 sum and has run. PATH is never edited.
setlocal EnableExtensions DisableDelayedExpansion

rem Filled in when a release is built.
set "RELEASES_URL="

for %%v in (STAGE ASSET EXPECTED ACTUAL FOUND) do set "%%v="
if defined CODEHAMR_RELEASES_URL set "RELEASES_URL=%CODEHAMR_RELEASES_URL%"
set "PROBLEM=this copy is not from a release. Set CODEHAMR_RELEASES_URL, or run: python build.py binary"
if not defined RELEASES_URL goto fail
if "%RELEASES_URL:~-1%"=="/" set "RELEASES_URL=%RELEASES_URL:~0,-1%"

rem A 32-bit shell finds the real processor in the second variable.
set "MACHINE=%PROCESSOR_ARCHITECTURE%"
if defined PROCESSOR_ARCHITEW6432 set "MACHINE=%PROCESSOR_ARCHITEW6432%"
if /i "%MACHINE%"=="AMD64" set "ASSET=codehamr-windows-amd64.exe"
if /i "%MACHINE%"=="ARM64" set "ASSET=codehamr-windows-arm64.exe"
set "PROBLEM=there is no binary for this processor. Run the release's codehamr.pyz with Python 3.9 or later."
if not defined ASSET goto fail

set "FOLDER=%LOCALAPPDATA%\Programs\codehamr"
if defined PREFIX for %%f in ("%PREFIX%\bin") do set "FOLDER=%%~ff"
set "TARGET=%FOLDER%\codehamr.exe"
rem Staged beside the target, so that the last step is a rename.
set "STAGE=%FOLDER%\.codehamr.%RANDOM%%RANDOM%"
mkdir "%STAGE%" 2>nul
set "PROBLEM=cannot write to the install folder. Set PREFIX to a folder of your own."
if not exist "%STAGE%" goto fail

rem Tools go by their full paths, because cmd would look in the current folder first.
set "PROBLEM=could not download the release."
set "CURL_OPTIONS=-fsSL --connect-timeout 30 --speed-limit 1 --speed-time 60"
"%SystemRoot%\System32\curl.exe" %CURL_OPTIONS% -o "%STAGE%\SHA256SUMS" "%RELEASES_URL%/latest/download/SHA256SUMS"
if not "%ERRORLEVEL%"=="0" goto fail
"%SystemRoot%\System32\curl.exe" %CURL_OPTIONS% -o "%STAGE%\codehamr.exe" "%RELEASES_URL%/latest/download/%ASSET%"
if not "%ERRORLEVEL%"=="0" goto fail

set "PROBLEM=%ASSET% does not match its SHA-256 sum."
for /f "usebackq tokens=1,2" %%a in ("%STAGE%\SHA256SUMS") do if "%%b"=="%ASSET%" set "EXPECTED=%%a"
"%SystemRoot%\System32\certutil.exe" -hashfile "%STAGE%\codehamr.exe" SHA256 >"%STAGE%\sum"
for /f "usebackq skip=1 delims=" %%a in ("%STAGE%\sum") do if not defined ACTUAL set "ACTUAL=%%a"
if not defined ACTUAL goto fail
if /i not "%ACTUAL: =%"=="%EXPECTED%" goto fail

set "PROBLEM=the downloaded program does not run here."
set "PROGRAM=%TARGET%"
call :read_version
set "INSTALLED_VERSION=%VERSION%"
set "INSTALLED_RANK=%RANK%"
set "PROGRAM=%STAGE%\codehamr.exe"
call :read_version
if not defined VERSION goto fail
if %INSTALLED_RANK% GTR %RANK% goto keep

rem A running program cannot be overwritten or deleted, but it can be renamed.
set "PROBLEM=could not replace codehamr.exe."
set "ASIDE=%TARGET%.%RANDOM%.old"
if exist "%TARGET%" move /y "%TARGET%" "%ASIDE%" >nul
if exist "%TARGET%" goto fail
move /y "%STAGE%\codehamr.exe" "%TARGET%" >nul
if not exist "%TARGET%" goto restore
del /q "%TARGET%.*.old" >nul 2>nul
rmdir /s /q "%STAGE%"
echo Installed codehamr %VERSION% as "%TARGET%"

for %%p in (codehamr.exe) do set "FOUND=%%~$PATH:p"
if /i "%FOUND%"=="%TARGET%" exit /b 0
echo Your PATH does not lead there yet. In the Start menu, open "Edit environment variables for your account",
echo add "%FOLDER%" to Path, and open a new terminal.
exit /b 0

:keep
rmdir /s /q "%STAGE%"
echo Kept codehamr %INSTALLED_VERSION%, which is newer than the release (%VERSION%). To go back, delete "%TARGET%" first.
exit /b 0

:restore
if exist "%ASIDE%" move /y "%ASIDE%" "%TARGET%" >nul
:fail
if defined STAGE rmdir /s /q "%STAGE%" 2>nul
>&2 echo install.cmd: %PROBLEM%
>&2 echo Nothing was changed.
exit /b 1

rem Sets VERSION, and RANK to a number that orders versions, if PROGRAM runs and is codehamr.
:read_version
set "VERSION="
set "RANK=0"
if not exist "%PROGRAM%" exit /b
"%PROGRAM%" --version >"%STAGE%\version" <nul
if not "%ERRORLEVEL%"=="0" exit /b
for /f "usebackq tokens=1,2" %%a in ("%STAGE%\version") do if "%%a"=="codehamr" set "VERSION=%%b"
if defined VERSION for /f "tokens=1-3 delims=." %%a in ("%VERSION%") do set /a "RANK=%%a*1000000+%%b*1000+%%c" 2>nul
exit /b
